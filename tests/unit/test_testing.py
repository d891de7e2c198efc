"""`vllm.logits_specs.testing`, and the older forms of a spec through it."""

import pytest
import torch

from tiny import EOS, PIECES, SIZE, Tokenizer, spec
from vllm.logits_specs import LogitsSpecError
from vllm.logits_specs.testing import ProcessorFailure, ProcessorTester


class Force:
    def __init__(self, first, step=0):
        self.next, self.step = first, step

    def __call__(self, output_ids, logits):
        logits[self.next] = torch.inf
        self.next += self.step
        return logits


def echo(prompt_ids, output_ids, logits):
    return Force(prompt_ids[len(output_ids)])(output_ids, logits)


counter = Force(100, 1)


@pytest.fixture(scope="module")
def tester(device):
    listed = ["test_testing:Force", "test_testing.echo", "test_testing:counter"]
    return ProcessorTester(Tokenizer(), listed, SIZE, device)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (spec("test_testing:Force", first=100), [100, 100]),
        (
            {"qualname": "test_testing.Force", "args": [100], "kwargs": {"step": 2}},
            [100, 102],
        ),
        (
            {"qualname": "test_testing.Force", "args": None, "kwargs": {"first": 7}},
            [7, 7],
        ),
        ("test_testing.echo", [50, 60]),
        ("test_testing.counter", [100, 101]),
        (Force(9, 1), [9, 10]),
    ],
)
def test_each_form_starts_anew(tester, entry, expected):
    for _ in range(2):
        assert tester.generate([entry], [50, 60], max_tokens=2).token_ids == expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("os.system", "not allowed here"),
        ({"qualname": "os.system", "args": ["true"]}, "not allowed here"),
        (
            {"qualname": "test_testing.Force", "args": [1, 2, 3]},
            "It takes: first, step",
        ),
        (
            {"qualname": "test_testing.Force", "args": {}, "more": 1},
            "only a list of args",
        ),
        ({"qualname": "ban_tokens", "args": [[1]]}, "by name"),
        ("test_testing.Force", "missing a required argument"),
        (spec("test_testing:Force", first={1}), "plain data"),
    ],
)
def test_what_an_engine_refuses(tester, entry, message):
    with pytest.raises(LogitsSpecError, match=message):
        tester.generate([entry])


def test_a_failure_has_the_traceback(tester):
    with pytest.raises(ProcessorFailure, match="IndexError") as failure:
        tester.generate([spec("test_testing:Force", first=SIZE)])
    assert "test_testing.py" in failure.value.trace


def test_preferred_tokens_come_unless_a_processor_objects(tester):
    assert tester.generate([], prefer=[99, 100, EOS]).text == "ab"
    found = tester.generate([spec("regex", pattern="ac")], prefer=[99, 100, EOS])
    assert (found.text, found.finish_reason) == ("ac", "stop")


def test_allows_and_logits_after(tester):
    choice = [spec("choice", choices=["ab"])]
    assert [tester.allows(choice, ids) for ids in ([99, 100], [99], [100])] == [
        True,
        False,
        False,
    ]
    assert tester.allows(choice, "ab") and tester.allows(
        [spec("regex", pattern="kelo")], "kelo"
    )
    assert tester.logits_after([Force(9, 1)], output=[9, 10]).argmax() == 11
    assert tester.logits_after([]).isfinite().sum() == len(PIECES)
