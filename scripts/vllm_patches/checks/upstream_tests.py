"""`make test-upstream`: upstream's tests of the patched files, on stock and patched.

Many need a GPU or a model, and fail on both. None may fail only on patched.
"""

import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

from ..host import paths, process
from ..host.errors import Failure, say
from ..series import sdist
from ..series.pin import Release
from . import engine_env

# Below the sdist's tests/.
_V1 = """
    config
    detokenizer/test_check_stop_strings.py
    detokenizer/test_decode_stream_seed.py
    detokenizer/test_min_tokens.py
    detokenizer/test_stop_string_while_stop_model_terminates.py
    engine/test_arg_utils.py
    test_config.py
    test_outputs.py
    test_request_input_bounds.py
    test_sampling_params.py
    tokenizers_/test_basic.py
    tokenizers_/test_detokenize.py
    tokenizers_/test_hf.py
    v1/core/test_async_scheduler.py
    v1/core/test_scheduler.py
    v1/engine/test_admission_control.py
    v1/engine/test_engine_args.py
    v1/engine/test_input_processor_executor.py
    v1/engine/test_input_processor_trace_replay.py
    v1/engine/test_logprobs_processor.py
    v1/engine/test_output_processor.py
    v1/engine/test_parallel_sampling.py
    v1/test_outputs.py
    v1/test_request.py
    v1/test_serial_utils.py
"""
_V0 = "test_sampling_params.py worker/test_model_runner.py"
SIDES = ("stock", "patched")


def test_upstream(releases: list[Release], keyword: str) -> None:
    lost = []
    for release in releases:
        stock, patched = map(outcomes, _run(release, keyword))
        for side, results in zip(SIDES, (stock, patched), strict=True):
            counts = Counter(results.values())
            shown = (f"{counts[k]:,} {k}" for k in ("passed", "failed", "skipped"))
            print(f"{release.version:8}{side:9}{', '.join(shown)}", flush=True)
        lost += [f"{release.version} {name}" for name in regressions(stock, patched)]
    if lost:
        raise Failure(
            f"{len(lost)} of upstream's tests pass on stock and not on patched:\n"
            + "".join(f"  {name}\n" for name in lost[:20])
            + f"See {paths.shown(paths.CACHE / 'logs')}/upstream-*-patched.log."
        )
    print("Every test that passes on stock passes on patched.")


def regressions(stock: dict[str, str], patched: dict[str, str]) -> list[str]:
    passing = [name for name, outcome in stock.items() if outcome == "passed"]
    if not passing:
        raise Failure(
            "No test passed on stock, so nothing was compared. Check K=, and "
            f"{paths.shown(paths.CACHE / 'logs')}/upstream-*-stock.log."
        )
    return [name for name in passing if patched.get(name) != "passed"]


def outcomes(report: str) -> dict[str, str]:
    """By test, from pytest's JUnit report."""
    found = {}
    for case in ElementTree.fromstring(report).iter("testcase"):
        kinds = {part.tag for part in case}
        outcome = "skipped" if "skipped" in kinds else "passed"
        name = f"{case.get('classname')}::{case.get('name')}"
        found[name] = "failed" if kinds & {"failure", "error"} else outcome
    return found


def _run(release: Release, keyword: str) -> list[str]:
    """Each side's report. They run side by side, and never ask the model hub."""
    pythons = [engine_env.install(release, stock=side == "stock") for side in SIDES]
    selection = [f"tests/{path}" for path in (_V1 if release.is_v1 else _V0).split()]
    wanted = {
        path: file
        for path, file in sdist.read(release)
        if path.startswith(("tests/", "pyproject.toml"))
    }
    say(f"Running the tests of vLLM {release.version} on stock and patched")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        sdist.place(wanted, folder)
        if release.is_v1:
            engine_env.run_script(pythons[0], "stand_in_models.py", name)
            shutil.copy(paths.ROOT / "scripts/inside/upstream_plugin.py", folder)
            selection += ["-p", "upstream_plugin"]
        children: list[subprocess.Popen[bytes]] = []
        for side, python in zip(SIDES, pythons, strict=True):
            log = paths.CACHE / "logs" / f"upstream-{release.version}-{side}.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            out = stack.enter_context(log.open("wb"))
            command = [str(python), "-m", "pytest", *selection, "-k", keyword]
            command += [f"--junitxml={side}.xml", f"--basetemp={side}-tmp"]
            command += [
                "--continue-on-collection-errors",
                "--timeout=120",
                "--tb=short",
            ]
            env = engine_env.environment(
                HF_HUB_OFFLINE="1",
                HF_HOME=name,
                OMP_NUM_THREADS="1",
                PYTHONHASHSEED="0",
            )
            started = process.started(
                command, cwd=name, env=env, stdout=out, stderr=out
            )
            children.append(stack.enter_context(started))
        for child in children:
            child.wait()
        reports = [folder / f"{side}.xml" for side in SIDES]
        return [path.read_text() if path.exists() else "<none/>" for path in reports]
