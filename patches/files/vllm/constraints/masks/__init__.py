# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Follows a sequence through its constraint, and says which tokens may come next."""
