# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A language as a tree, and what it takes for llguidance to enforce exactly that.

Regexes, grammars and schemas are all read into the nodes of `nodes.py`.
"""
