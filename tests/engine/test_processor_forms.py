"""Which ids a processor gets if it derives from transformers' base class."""

import typing
from collections.abc import Sequence

import pytest
import torch
from transformers import LogitsProcessor, LogitsProcessorList

from checkpoints import make_tokenizer
from vllm.logits_specs.testing import ProcessorTester

pytestmark = pytest.mark.once

TokenIds = list[int]
LISTS, BATCH = ([7], 1), ([[5, 6, 7]], 2)


def seen_by(processor):
    """What its last call got: the ids, and the dimensions of the scores."""
    tester = ProcessorTester(make_tokenizer(1000))
    tester.logits_after([processor], output=[7], prompt=[5, 6])
    return SEEN[-1]


SEEN = []


def note(ids, scores):
    SEEN.append((ids.tolist() if torch.is_tensor(ids) else ids, scores.dim()))
    return scores


def declaring(annotation):
    class Declares(LogitsProcessor):
        def __call__(self, input_ids: annotation, scores: "NotImported"):  # noqa: F821
            return note(input_ids, scores)

    class Inherits(Declares):
        pass

    return Inherits()


@pytest.mark.parametrize(
    ("annotation", "wanted"),
    [
        (list[int], LISTS),
        (list, LISTS),
        (typing.List[int], LISTS),  # noqa: UP006
        (Sequence[int], LISTS),
        (tuple[int, ...], LISTS),
        (list[int] | None, LISTS),
        (typing.NewType("Ids", list[int]), LISTS),
        ("list[int]", LISTS),
        ("List[int]", LISTS),
        ("TokenIds", LISTS),
        (torch.LongTensor, BATCH),
        ("torch.Tensor", BATCH),
        (torch.Tensor | list[int], BATCH),
        (list[list[int]], BATCH),
        (typing.Any, BATCH),
    ],
    ids=str,
)
def test_the_annotation_decides(annotation, wanted):
    assert seen_by(declaring(annotation)) == wanted


def test_without_annotations():
    class Plain(LogitsProcessor):
        def __call__(self, input_ids, scores):
            return note(input_ids, scores)

    class OnOutput(LogitsProcessor):
        def __call__(self, output_ids, logits):
            return note(output_ids, logits)

    class WithPrompt(LogitsProcessor):
        def __call__(self, prompt_ids, past_ids, scores):
            return note([prompt_ids, past_ids], scores)

    assert seen_by(Plain()) == BATCH and seen_by(OnOutput()) == LISTS
    assert seen_by(WithPrompt()) == ([[5, 6], [7]], 1)


def test_each_member_of_a_list_gets_its_own_form():
    members = [declaring(list[int]), lambda ids, scores: note(ids, scores)]
    assert seen_by(LogitsProcessorList(members)) == BATCH and SEEN[-2] == LISTS
