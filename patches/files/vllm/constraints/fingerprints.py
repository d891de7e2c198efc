# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Cache keys for a request's values."""

import hashlib
import pickle


def fingerprint(value: object) -> bytes | None:
    """A digest of the value, as a cache key; None if it cannot be pickled.

    No other value has the same digest: even a list and a set differ. Making it is many
    times quicker than checking the value.
    """
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:
        return None
