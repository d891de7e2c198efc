# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns a regex, schema or grammar into the object that enforces it.

The trial process loads this package, so it imports neither torch nor the rest of vLLM.
"""
