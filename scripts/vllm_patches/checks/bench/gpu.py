"""The CUDA wheel against upstream's, on one GPU with 80 GB.

Three engines share it: jump-forward on, off, and stock. They take turns batch by batch,
as a step's work goes on after its call has returned. Jumps are measured through
`structured_outputs`, and each side has its default backend.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import Figure, in_turn
from .turns import Engine

SIZES = ("0.5B", "7B")
ROUNDS = 7
_STANDARD, _PLAIN = "Stock, `structured_outputs`", "Stock, no spec"
_ROWS = {  # For each of our engines: its work, stock's, their two titles, and the goal.
    "off": [
        ("plain 1", "plain 1", "No processors, batch 1", "Stock", "≥ 0.99"),
        ("plain 256", "plain 256", "No processors, batch 256", "Stock", "≥ 0.99"),
        (
            "standard 256",
            "json 256",
            "`structured_outputs` on all 256",
            "Stock",
            "≥ 0.99",
        ),
        ("one spec", "plain 32", "One spec among 32 requests", _PLAIN, "≥ 0.97"),
        ("json 32", "json 32", "`json_schema` on all 32", _STANDARD, "≥ 1"),
        ("json 256", "json 256", "`json_schema` on all 256", _STANDARD, "≥ 1"),
        (
            "ban 256",
            "bias 256",
            "`ban_tokens` on all 256",
            "Stock, `logit_bias`",
            "≥ 0.97",
        ),
        ("one ngram", "plain 32", "`no_repeat_ngram` on one of 32", _PLAIN, "≥ 0.8"),
        ("ngram 32", "plain 32", "`no_repeat_ngram` on all 32", _PLAIN, "≥ 0.5"),
    ],
    "on": [
        (
            "extraction 1",
            "extraction 1",
            "Jump-forward: six short fields, batch 1",
            _STANDARD,
            "≥ 3",
        ),
        (
            "extraction 16",
            "extraction 16",
            "Jump-forward: six short fields, batch 16",
            _STANDARD,
            "≥ 2",
        ),
        (
            "extraction 256",
            "extraction 256",
            "Jump-forward: six short fields, batch 256",
            _STANDARD,
            "≥ 1",
        ),
        (
            "free text",
            "free text",
            "Jump-forward: mostly free text",
            _STANDARD,
            "≥ 0.98",
        ),
        (
            "plain 32",
            "plain 32",
            "Jump-forward: no constraints, batch 32",
            "Stock",
            "≥ 0.99",
        ),
    ],
}


def measure(release: Release) -> Iterator[Figure]:
    """The figures for masks, samplers and jumps, with a model of each size."""
    ours, stock = (
        engine_env.install(release, stock=side, device="cuda") for side in (False, True)
    )
    for size in SIZES:
        yield from compare({"on": ours, "off": ours, "stock": stock}, size)


def compare(pythons: dict[str, Path], size: str) -> Iterator[Figure]:
    """The figures for one model. A first round of each warms up."""
    say(f"Generating with the {size} model: stock and ours in turn")
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For `apply_model`.
    }
    with ExitStack() as stack:
        engines = {
            mode: Engine(python, stack, "bench_gpu.py", size, mode, **variables)
            for mode, python in pythons.items()
        }
        with ThreadPoolExecutor() as threads:
            list(threads.map(Engine.await_start, engines.values()))
        for mode, rows in _ROWS.items():
            for work, stocks, title, against, goal in rows:
                ours = partial(engines[mode].ask, work)
                pairs = in_turn(ours, partial(engines["stock"].ask, stocks), ROUNDS + 1)
                unit = "s" if work.startswith("extraction") else "tokens/s"
                yield Figure(f"{size}: {title}", against, unit, goal, pairs[1:])
