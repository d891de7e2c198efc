# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Holds a language as a tree, and writes it so that llguidance enforces exactly that.

Regexes, grammars and schemas are all read into the classes of `nodes`. `dead_ends`,
`merging` and `greed` rework such a tree, and `writer` turns it into text.
"""
