# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Structural tags, from admission to masks. `vllm.grammars.tags` explains the words.

`parts` rewrites a tag's new parts in a trial, and `admission` remembers them. In the
core, `compiled` holds a tag for all its sequences, and `matcher` follows one of them:
`step` takes a token, and `allowed` gives the mask.
"""
