"""The rows of `make bench SUITE=samplers` that need no engine, in microseconds.

Logits have Qwen2.5's width and padding. A sequence has 2,000 tokens that are drawn by
Zipf's law, and ends by repeating 8 of them. XTC acts in half of the rows.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench_steps import DEVICE, ROWS, TOKENIZER, TOKENS, in_turn, sampling_step, timed
from vllm.constraints.waiting import run_check
from vllm.logits_specs import Registry, Vocabulary
from vllm.logits_specs.admission import Admission
from vllm.logits_specs.runtime.batches import BatchedSteps, run_batched
from vllm.logits_specs.runtime.chain import Chain, Job, run_chains
from vllm.logits_specs.runtime.layout import Layout
from vllm.logits_specs.runtime.randomness import Seed
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

ROUNDS, LENGTH = 5, 2000
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "dry": ("one_by_one:Dry", {"multiplier": 0.8}),
    "xtc": ("one_by_one:Xtc", {"probability": 0.5, "threshold": 0.02}),
    "top_n_sigma": ("one_by_one:TopNSigma", {"n": 1}),
    "typical": ("one_by_one:Typical", {"p": 0.9}),
    "no_repeat_ngram": ("one_by_one:NoRepeatNgram", {"size": 3}),
}


class Step:
    """One step's logits and sequences. Each work meets freshly written logits."""

    def __init__(self, admission: Admission, batch: int, length: int) -> None:
        self.admission, self.registry = admission, admission.registry
        torch.manual_seed(0)
        self.scores = 3 * torch.randn(batch, ROWS, device=DEVICE)
        self.scores[:, TOKENS:] = -torch.inf
        self.logits = self.scores.clone()
        drawn = np.random.default_rng(0).zipf(1.1, (batch, length)) % 40_000 + 300
        drawn[:, -8:] = drawn[:, 100:108]
        self.ids: list[list[int]] = drawn.tolist()

    def time(self, work: Callable[[], object]) -> float:
        self.logits.copy_(self.scores)
        return timed(work)

    def top_p(self) -> Callable[[], float]:
        p = torch.full((len(self.ids),), 0.9, device=DEVICE)
        return lambda: self.time(
            lambda: sampling_step(apply_top_k_top_p(self.logits, None, p))
        )

    def batched(self, name: str, **more: Any) -> Callable[[], float]:
        specs = self._admit(name, SAMPLERS[name][1] | more)
        built = [BatchedSteps(self.registry, specs, Seed(n), 1) for n in self._rows]
        steps = {row: each.bans + each.samplers for row, each in enumerate(built)}
        layout = Layout.of_lists(self.ids, DEVICE)
        return partial(self.time, partial(run_batched, steps, self.logits, layout))

    def one_by_one(self, name: str, **more: Any) -> Callable[[], float]:
        factory, args = SAMPLERS[name]
        if name == "dry":
            texts = enumerate(self.registry.vocabulary.table.texts)
            more = {"breaking": [i for i, text in texts if {*text} & {*b'\n:"*'}]}
        specs = self._admit(factory, args | more)
        jobs = [
            Job(row, Chain(self.registry, specs), ids[:1], ids[1:])
            for row, ids in enumerate(self.ids)
        ]
        return partial(self.time, partial(run_chains, jobs, self.logits))

    def check_that_both_do_the_same(self, name: str) -> None:
        """But for rounding at the edge of what is kept."""
        more = {"probability": 1} if name == "xtc" else {}
        self.batched(name, **more)()
        ours = self.logits.clone()
        self.one_by_one(name, **more)()
        changed = (~torch.isclose(ours, self.scores, rtol=1e-4)).sum()
        differing = (~torch.isclose(ours, self.logits, rtol=1e-4)).sum()
        assert differing < changed / 1000, f"{name}: {differing} of {changed} differ"

    @property
    def _rows(self) -> range:
        return range(len(self.ids))

    def _admit(self, name: str, args: dict[str, Any]) -> Any:
        return run_check(self.admission.check([{"name": name, "args": args}], set()))


def main() -> None:
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. Omit DEVICE=cuda.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    listed = [factory for factory, _ in SAMPLERS.values()]
    registry = Registry(Vocabulary(ROWS, lambda: tokenizer), listed)
    admission = Admission(registry, "", crosses_processes=False, allow_pickle=False)
    small, large = (Step(admission, batch, LENGTH) for batch in (32, 256))
    long = Step(admission, 32, 10 * LENGTH)
    report: dict[str, Any] = {}
    for step in small, large:
        rounds = in_turn(step.top_p(), *map(step.batched, SAMPLERS), rounds=ROUNDS)
        for at, name in enumerate(SAMPLERS, 1):
            report[f"{name} {len(step.ids)}"] = [(r[at], r[0]) for r in rounds]
    for name in SAMPLERS:
        small.check_that_both_do_the_same(name)
        sides = large.batched(name), large.one_by_one(name)
        report[f"{name} one by one"] = in_turn(*sides, rounds=ROUNDS)
    for name in "dry", "no_repeat_ngram":
        report[f"{name} length"] = in_turn(long.batched(name), small.batched(name))
    report["device"] = torch.cuda.get_device_name() if DEVICE.type == "cuda" else ""
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
