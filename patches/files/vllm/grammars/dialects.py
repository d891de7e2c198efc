# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes each kind of constraint as a grammar for llguidance, and explains errors."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import gbnf_reader
from .constraint import Constraint
from .language.dead_ends import Alphabet, without_dead_ends
from .language.nodes import NOTHING, Rules, alt, lexeme, text
from .language.writer import write_grammar
from .lark_extensions import JsonCheck, PlainLark, as_plain_lark
from .lark_reader import read_lark
from .places import Places
from .regex_reader import stock_dialect, whole_match
from .schema.grammar import SchemaReader, is_for_llguidance
from .schema.style import ONE_LINE
from .token_names import replace_names_with_ids, spelled_name

# Without it, llguidance allows only one tokenization of a fixed string, which
# leaves nothing when another processor bans that one.
_ANY_TOKENIZATION = '\n%llguidance {"no_forcing": true}\n'


@functools.cache
def prepare() -> None:
    """Builds what the readers share, so that no constraint's time limit pays for it."""
    read_lark(PlainLark(r"start: /\w\s\D/i"))
    gbnf_reader.notation_parser()


def to_llguidance(
    constraint: Constraint,
    named_ids: dict[str, int],
    alphabet: Alphabet,
    check_json: JsonCheck,
) -> tuple[str, Places | None]:
    """The constraint in llguidance's dialect of Lark, and where to ban repeats.

    `named_ids` has the tokens that a grammar may name, and `check_json` gets each of
    its `%json` schemas. Raises `ValueError` with the place and the remedy.
    """
    with within_the_stack():
        found, places = _read(constraint, named_ids, alphabet, check_json)
        if not isinstance(found, str):
            return written(found, alphabet, constraint.kind == "json_schema"), places
    if constraint.is_standard:
        raise ValueError(
            "it has syntax or options of llguidance's own. Remove them, or use the "
            "guidance backend"
        )
    return found + _ANY_TOKENIZATION, None


def written(found: Rules, alphabet: Alphabet, is_json: bool) -> str:
    """The rules as text, less what no token spells. Raises `ValueError` if empty."""
    rules = found
    # JSON escapes control characters, so it needs no token for them.
    if not alphabet.has_all_from(" " if is_json else "\0"):
        rules = without_dead_ends(alphabet.restrict(found))
    if rules["start"] is not NOTHING:
        return write_grammar(rules) + _ANY_TOKENIZATION
    if found["start"] is NOTHING:
        raise ValueError("no text matches it")
    raise ValueError("each text that matches it has a character that no token spells")


@contextmanager
def within_the_stack() -> Iterator[None]:
    """A context for reading a constraint, which turns too deep a one into a refusal."""
    try:
        yield
    except RecursionError:
        raise ValueError("it is nested hundreds of levels deep. Flatten it") from None


def _read(
    constraint: Constraint,
    named_ids: dict[str, int],
    alphabet: Alphabet,
    check_json: JsonCheck,
) -> tuple[Rules | str, Places | None]:
    """The constraint's rules or text, and for a schema where to ban repeats."""
    if constraint.kind != "json_schema":
        return _read_language(constraint, named_ids, check_json), None
    if is_for_llguidance(schema := json.loads(constraint.text)):
        return _unread_schema(constraint), None
    return SchemaReader(schema, constraint, alphabet).read()


def _read_language(
    constraint: Constraint, named_ids: dict[str, int], check_json: JsonCheck
) -> Rules | str:
    """The constraint's rules, with no dead ends, or text for llguidance to read."""
    source, is_standard = constraint.text, constraint.is_standard
    if constraint.kind == "regex":
        dialect = stock_dialect(source) if is_standard else "python"
        flags = re.DOTALL if dialect == "xgrammar" else re.NOFLAG
        return {"start": lexeme(whole_match(source, dialect, flags))}
    if constraint.kind == "choice":
        return {"start": lexeme(alt(map(text, json.loads(source))))}
    if gbnf_reader.is_gbnf(source):
        return without_dead_ends(gbnf_reader.read_gbnf(source, named_ids, is_standard))
    if is_standard and (name := spelled_name(source, named_ids)):
        raise ValueError(
            f"{name:.100} could be text or a token. For the token, remove its quotes"
        )
    source = replace_names_with_ids(source, named_ids)
    plain = as_plain_lark(source, check_json, is_standard)
    if plain is None or any(map(is_for_llguidance, plain.schemas.values())):
        return source
    return without_dead_ends(read_lark(plain))


def _unread_schema(constraint: Constraint) -> str:
    """A grammar that hands the schema to llguidance's own compiler."""
    schema = json.loads(constraint.text, object_hook=_refuse_rounding)
    if not isinstance(options := schema["x-guidance"], dict):
        raise ValueError('at $["x-guidance"]: it must be an object')
    if constraint.declared_keys_only or constraint.whitespace_pattern is not None:
        raise ValueError(
            'at $["x-guidance"]: beside declared_keys_only or whitespace_pattern, it '
            "takes only options about whitespace. Remove the others"
        )
    schema["x-guidance"] = ONE_LINE | options
    return f"start: %json {json.dumps(schema)}"


def _refuse_rounding(part: dict[str, Any]) -> dict[str, Any]:
    """The part as it is. Raises `ValueError` for a constant that llguidance rounds."""
    listed = part.get("enum")
    for value in [part.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"{value} is beyond 2**53. Use a string or a regex")
    return part


def explain_llguidance_error(error: str, is_users_text: bool) -> str:
    """The message from llguidance, without the text that `to_llguidance` wrote."""
    if error.startswith("NoExtension"):
        return "no text matches it"
    if is_users_text:
        return re.sub(r"\n.*no_forcing.*", "", error)
    return re.sub(r"^at \d+\(\d+\): |\n +\d+ \|(?s:.*)", "", error)
