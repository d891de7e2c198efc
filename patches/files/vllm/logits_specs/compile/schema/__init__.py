# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rewrites a JSON Schema into rules that llguidance can enforce.

`document` reads it, in any draft. `algebra` resolves `oneOf`, `not` and the like into
`shapes`, each a set of values of one type. `grammar` writes those as rules.
"""
