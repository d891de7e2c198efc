"""A trial's processes neither hang nor stay behind, whatever the compiler does."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from odd_compiler import OddCompiler, OddJob
from vllm.constraints.trials import process as trial_process
from vllm.constraints.trials.lanes import Trials
from vllm.constraints.waiting import Overloaded, run_check
from vllm.limits.settings import GRAMMAR_SECONDS

ENGINE = """
import conftest, sys
from test_trial_processes import try_out
print(try_out(sys.argv[1]).error)
"""


def try_out(kind):
    trials = Trials(OddCompiler, "tiny")
    return run_check(trials.answer_to(OddJob(kind), GRAMMAR_SECONDS, None))


def start_engine(kind, stack_kib):
    command = ["sh", "-c", f'ulimit -s {stack_kib} && exec "$@"', "sh", sys.executable]
    return psutil.Popen(
        [*command, "-c", ENGINE, kind],
        cwd=Path(__file__).parent,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_threads_start_under_a_large_limit_for_stacks():
    with start_engine("threads", 1 << 20) as engine:
        assert engine.stdout.read() == "None\n"


def test_one_that_sleeps_for_ever_is_ended(monkeypatch):
    monkeypatch.setattr(trial_process, "_MAX_ASLEEP_SECONDS", 0.2)
    with pytest.raises(Overloaded, match="hangs"):
        try_out("sleep")


def test_a_first_job_needs_no_new_process_after_a_warm_up():
    def family():
        return set(psutil.Process().children(recursive=True))

    trials, before = Trials(OddCompiler, "tiny"), family()
    trials.warm_up("odd").result()
    warm = family()
    answer = run_check(trials.answer_to(OddJob("threads"), GRAMMAR_SECONDS, None))
    assert answer.error is None and len(warm - before) == 3 and family() <= warm


def test_none_outlives_an_engine_that_is_killed():
    with start_engine("sleep", 8192) as engine:
        while not any(
            each.num_threads() > 1 and each.nice() > os.nice(0)
            for each in engine.children(recursive=True)
        ):
            assert engine.poll() is None
            time.sleep(0.02)
        family = engine.children(recursive=True)
        engine.kill()
    deadline = time.monotonic() + 20
    while (left := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for each in left:
        each.kill()
    assert len(family) == 3 and not left


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
