"""Users' own processors, importable by workers, and the check of what they saw."""

import ctypes
import json
import os
import random
import shlex
import sys
import uuid
from collections import defaultdict
from functools import partial

import numpy as np
import torch

from checkpoints import EOS

RECORDER, FAULTY = "processors:Recorder", "processors:Faulty"
GAMBLER, SCANNER = "processors:Gambler", "processors:Scanner"


def spec(name, **args):
    return {"name": name, "args": args}


class Recorder:
    """Forces tokens that no other instance or rank would choose, and logs its life."""

    def __init__(self, log, eos_at=None, among=(300, 900), first=None):
        self.log, self.eos_at, self.among, self.first = log, eos_at, among, first
        self.id, self.calls = uuid.uuid4().hex, 0
        self.write(event="new")

    def write(self, **event):
        with open(self.log, "a") as file:
            file.write(json.dumps({"id": self.id, **event}) + "\n")

    def __call__(self, prompt_ids, output_ids, logits):
        self.calls += 1
        token = random.SystemRandom().randrange(*self.among)
        token = self.first if self.first and not output_ids else token
        token = EOS if self.calls == self.eos_at else token
        score = float(logits[300])
        self.write(
            event="call", prompt=prompt_ids, output=output_ids, token=token, score=score
        )
        return torch.full_like(logits, -torch.inf).index_fill_(
            0, torch.tensor(token), 0
        )

    def __del__(self):
        self.write(event="released")


def recorder(log, **args):
    return spec(RECORDER, log=str(log), **args)


def lives(log):
    """Each instance's events."""
    events = defaultdict(list)
    for line in log.read_text().splitlines():
        event = json.loads(line)
        events[event["id"]].append(event)
    return list(events.values())


def all_released(log):
    return all(life[-1]["event"] == "released" for life in lives(log))


def assert_one_call_per_token(log, sequences, model=None):
    """`sequences` are (prompt ids, output ids). Given transformers' `model`, also
    check that each call got the logits of that history, which needs all ranks."""
    seen = []
    for life in lives(log):
        calls = [event for event in life if event["event"] == "call"]
        prompt, output = calls[0]["prompt"], [call["token"] for call in calls]
        histories = [(call["prompt"], call["output"]) for call in calls]
        assert histories == [(prompt, output[:n]) for n in range(len(output))]
        seen.append((prompt, output))
        if model:
            logits = model(torch.tensor([prompt + output[:-1]])).logits[0]
            scores = torch.tensor([call["score"] for call in calls])
            assert torch.allclose(scores, logits[len(prompt) - 1 :, 300], atol=1e-2)
    assert sorted(seen) == sorted((list(p), list(o)) for p, o in sequences)


def draw():
    """A number that takes a draw from each of the global generators."""
    return random.randrange(600) + np.random.randint(600) + int(torch.randint(600, ()))


class Gambler:
    """Forces random tokens. It also draws when it is built and released."""

    def __init__(self, own_seed=None):
        if own_seed is not None:
            for library in (random.seed, np.random.seed, torch.manual_seed):
                library(own_seed)
        draw()

    def __call__(self, output_ids, logits):
        logits[300 + draw() % 600] = torch.inf
        return logits

    def __del__(self):
        draw()


class Scanner:
    """Forces one of the tokens that have a letter, by its seed. Logs each scan."""

    @staticmethod
    def prepare_spec(letter, log, tokenizer):
        if len(letter) != 1:
            raise ValueError("letter must be one character")
        with open(log, "a") as file:
            file.write(f"{os.getpid()}\n")
        return [i for i in range(300, 900) if letter in tokenizer.decode([i])]

    def __init__(self, letter, log, prepared, seed):
        self.ids, self.random = prepared, random.Random(seed)

    def __call__(self, output_ids, logits):
        logits[self.random.choice(self.ids)] = torch.inf
        return logits


class Staller:
    """Does not return until there is a file. It may keep other threads from running."""

    def __init__(self, until, holds_the_lock):
        libc = (ctypes.PyDLL if holds_the_lock else ctypes.CDLL)(None)
        wait = f"until [ -e {shlex.quote(until)} ]; do sleep 0.1; done"
        self.wait = partial(libc.system, wait.encode())

    def __call__(self, output_ids, logits):
        self.wait()
        return logits


class Faulty:
    def __init__(self, how, at=2):
        if how == "factory":
            raise KeyError("no such setting")
        self.how, self.at = how, at

    def __call__(self, output_ids, logits):
        if len(output_ids) < self.at:
            return logits
        return {
            "raise": lambda: 1 / 0,
            "exit": lambda: sys.exit("enough"),
            "shape": lambda: logits[:10],
            "none": lambda: None,
            "nan": lambda: logits.index_fill_(0, torch.tensor(5), torch.nan),
            "empty": lambda: logits.fill_(-torch.inf),
        }[self.how]()


FAULTS = {
    "factory": "KeyError: 'no such setting'",
    "raise": "ZeroDivisionError",
    "exit": "SystemExit: enough",
    "shape": "returned shape (10,) instead of",
    "none": "NoneType",
    "nan": "returned NaN",
    "empty": "left no token",
}


def faulty(how, **args):
    return spec(FAULTY, how=how, **args)


def vandal(tokenizer):
    tokenizer.add_tokens(["<vandalized>"])
    return lambda output_ids, logits: logits


class Counter:
    """A live processor with state: forces 300, 301, ..."""

    def __init__(self):
        self.next = 300

    def __call__(self, output_ids, logits):
        logits[self.next] = torch.inf
        self.next += 1
        return logits
