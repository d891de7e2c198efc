"""A user's factory: its seed, `prepare_spec`, and the batched form."""

import math
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from batching import Sequence, admitting, step_of
from tiny import SIZE, Tokenizer, spec
from vllm.logits_specs import BatchedProcessor, LogitsSpecError, Registry, Vocabulary
from vllm.logits_specs.catalog import catalog
from vllm.logits_specs.runtime.batches import run_batched_now
from vllm.logits_specs.runtime.watch import current_call
from vllm.logits_specs.testing import ProcessorFailure, ProcessorTester

calls = []


def force(token):
    return lambda output_ids, logits: logits.index_fill(
        0, logits.new_tensor(token).long(), 1e9
    )


def by_seed(seed):
    return force(seed)


def seed_by_place(seed=50, /):
    return force(seed)


def seed_by_name(*others, seed):
    return force(seed)


def by_chance():
    return lambda output_ids, logits: force(random.randrange(2, 258))([], logits)


class Letter:
    @staticmethod
    def prepare_spec(letter, case, tokenizer):
        calls.append((letter, case))
        if letter == "exit":
            sys.exit("enough")
        if len(letter) != 1:
            raise ValueError("letter must be one character")
        ids = tokenizer.encode(getattr(letter, case)(), add_special_tokens=False)
        return set(ids) if letter == "!" else ids[1:]

    def __init__(self, letter, prepared, case="lower", unused=0):
        self.token = prepared[0]

    def __call__(self, output_ids, logits):
        return force(self.token)(output_ids, logits)


class Slow:
    may_end = threading.Event()

    @classmethod
    def prepare_spec(cls, **args):
        calls.append(args)
        assert cls.may_end.wait(60)

    def __init__(self, **args):
        pass


class Next(BatchedProcessor):
    """Forces the id that lies `step` after the last."""

    def __init__(self, step=1, fault=None):
        assert fault != "factory"
        self.step, self.fault = step, fault

    @classmethod
    def process(cls, logits, batch):
        calls.append((current_call().label, len(logits)))
        random.seed(1)
        logits.fill_(1)
        for row, fault in enumerate(each.fault for each in batch.processors):
            assert fault != "raise"
            if fault in ("shape", "none"):
                return logits[:, :3] if fault == "shape" else None
            logits[row] = {"nan": math.nan, "empty": -math.inf}.get(fault, 1)
        ids = batch.last_tokens(1) + batch.column("step", torch.int64)
        return logits.scatter(1, ids, logits.gather(1, ids) * math.inf)


def hidden():
    return Next()


NAMES = ["by_seed", "by_chance", "Letter", "Slow", "Next", "hidden"]
LISTED = BY_SEED, BY_CHANCE, LETTER, SLOW, NEXT, HIDDEN = [
    f"test_own_processors:{name}" for name in NAMES
]


@pytest.fixture
def tester(device):
    calls.clear()
    return ProcessorTester(Tokenizer(), LISTED, SIZE, device)


@pytest.fixture
def registry():
    calls.clear()
    return Registry(Vocabulary(SIZE, Tokenizer), LISTED)


def test_a_factory_gets_the_seed_unless_its_spec_has_one(tester):
    def first(entry):
        return tester.generate([entry], seed=77, max_tokens=1).token_ids[0]

    assert first(spec(BY_SEED)) == 77 and first(spec(BY_SEED, seed=50)) == 50
    assert first({"qualname": BY_SEED, "args": [60]}) == 60


def test_a_seed_is_given_only_by_name():
    by_place, by_name = (f"test_own_processors:seed_by_{n}" for n in ("place", "name"))
    tester = ProcessorTester(Tokenizer(), [by_place, by_name], SIZE)
    for entry, token in (
        (spec(by_place), 50),
        ({"qualname": by_name, "args": [1, 2]}, 77),
    ):
        assert tester.generate([entry], seed=77, max_tokens=1).token_ids == [token]


def test_the_global_generators_follow_the_seed(tester):
    one, again, other = (
        tester.generate([spec(BY_CHANCE)], seed=seed, max_tokens=8)
        for seed in (7, 7, 8)
    )
    assert one == again != other and len(set(one.token_ids)) > 1


def test_a_spec_is_prepared_once_for_the_arguments_that_count(tester):
    def text(**args):
        return tester.generate([spec(LETTER, **args)], max_tokens=2).text

    assert text(letter="Q") == text(letter="Q", unused=1) == "qq"
    assert text(letter="Q", case="upper") == "QQ"
    assert calls == [("Q", "lower"), ("Q", "upper")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"letter": "ab"}, r"\[0\] \(.*Letter\): letter must be one character$"),
        ({"letter": 5}, "TypeError: object of type 'int' has no len"),
        ({"letter": "exit"}, "SystemExit: enough"),
        ({"letter": "!"}, "prepare_spec must return data.*got set"),
        ({"letter": "a", "prepared": [3]}, "the engine supplies prepared"),
        ({}, "It takes: letter, case, unused$"),
    ],
)
def test_a_refusal_at_admission(tester, args, message):
    with pytest.raises(LogitsSpecError, match=message):
        tester.generate([spec(LETTER, **args)])


def test_requests_share_a_slow_preparation_and_others_pass_it(registry):
    admit = admitting(registry)
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(admit, [spec(SLOW, a=1)]) for _ in range(3)]
        admit([spec(LETTER, letter="a")])
        assert not any(each.done() for each in waiting)
        Slow.may_end.set()
        assert all(each.result() for each in waiting)
    assert calls.count({"a": 1}) == 1


def test_the_catalog_asks_for_nothing_that_the_engine_supplies(registry):
    listed = {each["name"]: each["arguments"] for each in catalog(registry)["data"]}
    assert [each["name"] for each in listed[LETTER]] == ["letter", "case", "unused"]
    assert listed[BY_SEED] == [{"name": "seed", "type": None, "required": False}]


def test_the_tester_runs_a_batched_one_after_the_others(tester):
    assert tester.generate([spec(NEXT, step=2)], [97], max_tokens=3).text == "ace"
    banned = [spec(NEXT), spec("ban_tokens", ids=[98])]
    assert tester.logits_after(banned, prompt=[97])[98] == -math.inf
    assert current_call() is None
    with pytest.raises(ProcessorFailure, match="Next.*returned NaN"):
        tester.generate([spec(NEXT, fault="nan")], [97])
    with pytest.raises(ProcessorFailure, match="Next.*AssertionError"):
        tester.generate([spec(NEXT, fault="factory")], [97])


def test_a_batched_one_must_be_listed_as_its_class(tester):
    with pytest.raises(LogitsSpecError, match="cannot be a live object"):
        tester.generate([Next()])
    with pytest.raises(ProcessorFailure, match="must be its own class"):
        tester.generate([spec(HIDDEN)])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "AssertionError"),
        ("shape", r"returned shape (1, 3)"),
        ("none", "NoneType"),
        ("nan", "returned NaN"),
        ("empty", "left no token"),
    ],
)
def test_a_batched_one_fails_only_the_sequence_at_fault(
    registry, device, fault, message
):
    lists = [[spec(NEXT)], [], [spec(NEXT, fault=fault)], [spec(NEXT, step=2)]]
    sequences = [Sequence(specs, [50]) for specs in lists]
    steps, layout = step_of(registry, admitting(registry), sequences, device)
    logits, state = torch.zeros(4, SIZE, device=device), random.getstate()
    ((place, failure),) = run_batched_now(steps, logits, layout).items()
    assert place == 2 and message in str(failure)
    assert logits.argmax(1)[[0, 3]].tolist() == [51, 52] and not logits[1:3].any()
    assert calls[0] == (f"logits_processors[0] ({NEXT})", 3)
    assert random.getstate() == state
