"""Checking a request's specs once, and the trials of their constraints."""

import asyncio
import contextlib
import copy
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tiny import spec
from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.trials import compile_metrics as metrics
from vllm.constraints.trials import lanes as trial
from vllm.constraints.waiting import Overloaded, run_check, run_check_async
from vllm.logits_specs import Registry
from vllm.logits_specs.admission import Admission
from vllm.logits_specs.runtime.chain import Chain


def endless(variant=0):
    schema = {"minItems": 10**8 + variant, "x-guidance": {"lenient": False}}
    return spec("json_schema", schema=schema)


def trials_run():
    (family,) = metrics.COMPILE_SECONDS.collect()
    return sum(each.value for each in family.samples if each.name.endswith("_count"))


def compiling_child():
    """Waits until a trial has run for a while. Earlier ones may be idle, or ending."""
    at_first = {}
    for _ in range(3000):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds = sum(child.cpu_times()[:2])
                worked = seconds - at_first.setdefault(child.pid, seconds)
                if child.nice() > os.nice(0) and worked > 0.15:
                    return child
        time.sleep(0.01)
    pytest.fail("No trial is running.")


@pytest.fixture
def admission(registry):
    return Admission(registry, "tiny", crosses_processes=False, allow_pickle=False)


@pytest.fixture
def admit(admission):
    return lambda *specs: run_check(admission.check(list(specs), set()))


def test_it_copies_specs_and_names_a_wrong_one(admit):
    given = spec("choice", choices=["a"])
    admitted = admit(given)
    given["args"]["choices"].append("b")
    assert admitted == [spec("choice", choices=["a"])] != admit(given)
    with pytest.raises(
        ValueError, match=r"(?s)\[1\] \(regex\).*unterminated subpattern"
    ):
        admit(given, spec("regex", pattern="ab(c"))


def test_a_known_spec_does_not_vouch_for_one_that_only_looks_like_it(admit):
    admit(spec("ban_tokens", ids=[1]))
    for ids in ([1.0], [True], {1}):
        with pytest.raises(ValueError, match="integers|plain data"):
            admit(spec("ban_tokens", ids=ids))


def test_sequences_share_a_spec_and_a_budget_also_after_a_pickle(admit, registry):
    first, second = (admit(spec("allow_tokens", ids=[5, 6])) for _ in range(2))
    sent = pickle.loads(pickle.dumps(first))
    assert sent[0] is first[0] is second[0] and copy.deepcopy(first) is first
    chains = [Chain(registry, each) for each in (first, sent, second)]
    assert chains[0].budget is chains[1].budget is not chains[2].budget


def test_a_users_factory_gets_arguments_of_its_own(registry):
    registry = Registry(registry.vocabulary)
    registry.factories["pops"] = lambda items: items.pop() and (lambda _, x: x)
    admission = Admission(registry, "tiny", crosses_processes=False, allow_pickle=False)
    admitted = run_check(admission.check([spec("pops", items=[1])], set()))
    assert all(Chain(registry, admitted).steps for _ in range(2))


def test_a_constraint_is_tried_once(admit):
    before = trials_run()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(admit, [spec("regex", pattern="[a-z]{9}")] * 8))
    assert trials_run() == before + 1


def test_waiting_for_the_processor_is_not_charged(admit, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_SPEC_COMPILE_SECONDS", "0.5")
    with ThreadPoolExecutor() as pool:
        refusal = pool.submit(admit, endless())
        (child := compiling_child()).suspend()
        time.sleep(1)
        assert not refusal.done()
        child.resume()
    assert "0.5 s of processor time" in str(refusal.exception())


def test_a_trial_that_the_host_kills_is_no_verdict(admit, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_SPEC_COMPILE_SECONDS", "1")
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(admit, endless())
        compiling_child().send_signal(signal.SIGKILL)
    assert isinstance(outcome.exception(), Overloaded)
    with pytest.raises(ValueError, match="too costly"):
        admit(endless())


def test_memory_has_a_limit(admit, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_COMPILE_MIB", "32")
    with pytest.raises(ValueError, match="over 32 MiB.*VLLM_MAX_COMPILE_MIB"):
        admit(endless())
    assert admit(spec("regex", pattern="a"))


def test_a_trial_ends_with_the_last_request_that_waits_for_it(admission, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_SPEC_COMPILE_SECONDS", "600")

    async def main():
        checks = (admission.check([endless()], set()) for _ in range(2))
        first, last = (
            asyncio.create_task(run_check_async(c, Overloaded)) for c in checks
        )
        child = await asyncio.to_thread(compiling_child)
        first.cancel()
        await asyncio.sleep(0.1)
        assert child.is_running() and not last.done()
        last.cancel()
        assert (await asyncio.to_thread(psutil.wait_procs, [child], 30))[0]

    before = trials_run()
    asyncio.run(main())
    assert trials_run() == before


def test_past_the_queue_for_costly_ones_the_server_is_busy(
    admission, admit, monkeypatch
):
    monkeypatch.setenv("VLLM_MAX_SPEC_COMPILE_SECONDS", "600")
    monkeypatch.setattr(trial, "MAX_SLOW_WAITING", 1 - trial._SLOW_PLACES)
    holder = admission.check([endless(1)], set())
    next(holder)
    compiling_child()
    try:
        with pytest.raises(Overloaded, match="busy"):
            admit(endless(2))
        assert admit(spec("regex", pattern="cheap"))
    finally:
        holder.close()


def test_specs_have_the_common_budget_unless_a_step_may_wait_for_them(
    admission, monkeypatch
):
    monkeypatch.setenv("VLLM_MAX_GRAMMAR_COMPILE_SECONDS", "0.001")
    slow = spec("choice", choices=list(map(str, range(5000))))
    with pytest.raises(ValueError, match="get 0.001 s of processor time"):
        run_check(admission.check([slow], set(), has_core=True))
    assert run_check(admission.check([slow, slow], set(), has_core=True))
    assert run_check(admission.check([slow], set(), has_core=False))


def test_a_translation_stands_for_its_constraint(admit, registry, monkeypatch):
    letter = {"type": "string", "pattern": "^[A-C]$"}
    names = {"patternProperties": {"^é": {"uniqueItems": True, "items": letter}}}
    (entry,) = pickle.loads(pickle.dumps(admit(spec("json_schema", schema=names))))
    built = registry.build_for(entry)
    assert built.source.key == built.constraint.key
    table = registry.vocabulary.table
    direct = Compiler(table).compile(built.constraint)
    monkeypatch.delattr("vllm.grammars.dialects.to_llguidance")
    translated = Compiler(table).compile(built.source)

    def described(grammar):
        root = grammar.repeats[0].root.inside(None, "object")
        places = root, root.inside(None, "array")
        return [(p.compared, p.supply, p.single_keys, p.labels) for p in places]

    assert described(translated) == described(direct)
    assert all(compared for compared, *_ in described(direct))
