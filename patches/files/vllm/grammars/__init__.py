# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns a regex, schema, grammar or choice into a grammar for llguidance.

`dialects.to_llguidance` is the way in. Nothing here imports torch or the rest of vLLM.
"""
