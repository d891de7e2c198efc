# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rewrites a JSON Schema into rules that llguidance can enforce.

`document` reads the schema, in any draft. `algebra` resolves `oneOf`, `not` and the
like into `shapes`. `grammar` writes those as rules, with the help of `objects`,
`arrays`, `scalars`, `strings` and `numbers`. `repeats` finds where a matcher must keep
a key or an item from coming twice.

These words are used throughout:

- A *kind* is a JSON type. Integers are of the kind "number".
- A *goal* is a tuple of schemas, all of which a value must satisfy.
- A *shape* is a set of values of one kind, with no choice left in it.
- A *narrow* set has only valid values, but may lack a few. The output comes from those.
  A *wide* set (`is_wide`) has every valid value, and perhaps invalid ones. It serves to
  prove that there are none, and it is what a `not` takes away.
"""
