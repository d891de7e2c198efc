# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a structural tag, which is how xgrammar and vLLM describe tool calls.

A tag is fixed and free text around *parts*: schemas, regexes and grammars. Each part is
rewritten by itself, so a list of tools costs only what is new in it. `reader` turns the
rest into an `envelope`, which a matcher follows without llguidance.

- A *marker* is a token that the model has for a part of the fixed text, such as
  `<tool_call>`. It is never spelled in pieces.
- A *piece* is a grammar for llguidance. A part is one piece, unless it is a schema in
  one of the XML `styles`: then `arguments` gives each value its own.
- A *hole* is the place of a piece in the envelope.
"""
