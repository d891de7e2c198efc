# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The base class of the libraries that parse a regex or a schema themselves."""

import json
import re

from vllm.grammars.constraint import Constraint

from . import Library


class ThirdPartyLibrary(Library):
    """A library whose own messages do not say where a regex or a schema is wrong."""

    def locate_syntax_error(self, constraint: Constraint) -> str | None:
        if constraint.kind == "json_schema":
            from jsonschema import Draft202012Validator, SchemaError
            from jsonschema.validators import validator_for

            schema = json.loads(constraint.text)
            try:
                validator_for(schema, default=Draft202012Validator).check_schema(schema)
            except SchemaError as e:
                return f"at {e.json_path}: {e.message}"
        elif constraint.kind == "regex":
            try:
                re.compile(constraint.text)
            except re.error as e:
                return str(e)
        return None
