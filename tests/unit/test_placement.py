"""Which constraints an engine core takes, and which wait for a model's answer."""

import pytest

from tiny import spec
from vllm.grammars.token_names import mentions, replace_names_with_ids
from vllm.logits_specs.placement import (
    choose_for_core,
    find_constraints,
    held_after_reasoning,
)

REGEX, BAN = spec("regex", pattern="a"), spec("ban_tokens", ids=[3])
AT_ONCE = spec("regex", pattern="a", enable_in_reasoning=True)
OWN = spec("my_processors:StopAfter")


def waiting(registry, processors):
    found = find_constraints(registry, processors)
    return held_after_reasoning(found, lambda each: mentions(each, "</think>", [77]))


@pytest.mark.parametrize(
    ("processors", "in_core"),
    [
        ([BAN, OWN], ()),
        ([OWN, REGEX, BAN, REGEX], (1, 3)),
        ([REGEX, OWN, REGEX], (0,)),
        ([REGEX, print, REGEX], (0,)),
        ([AT_ONCE, REGEX, AT_ONCE], (0, 2)),
    ],
)
def test_those_that_can_share_one_mask_go_to_the_core(registry, processors, in_core):
    found = find_constraints(registry, processors)
    assert choose_for_core(processors, found, waiting(registry, processors)) == in_core


@pytest.mark.parametrize(
    ("constraint", "waits"),
    [
        (REGEX, True),
        (AT_ONCE, False),
        (spec("regex", pattern="<think>.*"), True),
        (spec("regex", pattern=r".*\<\/think\>.*"), False),
        (spec("choice", choices=["</think>yes"]), False),
        (spec("grammar", grammar="start: /.*/ </think>"), False),
        (spec("grammar", grammar='start: "</think>"'), False),
        (spec("grammar", grammar="start: <[5,77]>"), False),
        (spec("grammar", grammar='start: <[177]> "77"'), True),
        (spec("grammar", grammar='start: "a" // after </think>'), True),
        (spec("json_schema", schema={"const": "</think>"}), False),
        (spec("json_schema", schema={"description": "After </think>"}), True),
        (spec("json_schema", schema={"examples": ["</think>"]}), True),
        (spec("regex", pattern="</think>", enable_in_reasoning=False), True),
    ],
)
def test_a_constraint_that_names_the_end_does_not_wait(registry, constraint, waits):
    assert bool(waiting(registry, [constraint])) == waits


def test_enable_in_reasoning_must_be_a_boolean(registry):
    with pytest.raises(ValueError, match="must be true or false, got 'no'"):
        find_constraints(
            registry, [spec("regex", pattern="a", enable_in_reasoning="no")]
        )


def test_only_a_name_outside_of_strings_and_comments_is_replaced():
    rest = r""""<a>" "\"<a>" /<a>\/<a>/ <[3]> %json {"const": "#<a>"} # <a> <b>"""
    replaced = replace_names_with_ids(f"start: <a> {rest}\n | <a>", {"<a>": 9})
    assert replaced == f"start: <[9]> {rest}\n | <[9]>"
