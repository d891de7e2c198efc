# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Cache keys for a request's values."""

import hashlib
import pickle


def fingerprint(value: object) -> bytes | None:
    """A digest that no other value has, for caches; None if there can be none.

    It is many times quicker than a check, and it tells a list from a set.
    """
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:
        return None
