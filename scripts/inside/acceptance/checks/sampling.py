"""Checks of logits processors and samplers."""

from collections.abc import Callable
from typing import Any

import torch

from ..plugins import COUNT
from ..served import PROMPT, ROUNDING, Served, require

_FEW = list(range(700, 708))
"""The ids that a sampler has to choose from."""


def processors(served: Served) -> None:
    """Each sequence has its own instance of a user's class, called once a token."""
    spec = {"name": COUNT, "args": {"first": 700}}
    for choice in served.choices(logits_processors=[spec], n=2, temperature=1):
        ids = choice["token_ids"]
        require(ids == _FEW[:5], f"A processor forced {_FEW[:5]}, and it gave {ids}.")
    spec = {"name": "regex", "args": {"pattern": "4[12]"}}
    text = served.choices(logits_processors=[spec])[0]["text"]
    require(text in ("41", "42"), f"It wrote {text!r} under the spec {spec}.")


def samplers(served: Served) -> None:
    """Each is set so that it decides the tokens, which transformers' scores predict."""
    works = {
        "dry": _avoids_repeats(
            served, dry_multiplier=100, dry_allowed_length=0, dry_sequence_breakers=[]
        ),
        "no_repeat_ngram": _avoids_repeats(served, no_repeat_ngram_size=1),
        "top_n_sigma": _picks(served, torch.positive, top_n_sigma=0.001),
        "xtc": _picks(served, torch.neg, xtc_probability=1, xtc_threshold=1e-6),
        "typical": _picks(served, _nearness_to_entropy, typical_p=0.001),
    }
    wrong = [name for name in works if not works[name]]
    require(not wrong, f"The tokens do not follow {', '.join(wrong)}.")


def _avoids_repeats(served: Served, **fields: Any) -> bool:
    """Whether the output has just those ids of `_FEW` that the prompt lacks."""
    prompt, others = [*PROMPT, *_FEW[:4]], _FEW[4:]
    ids = served.ids(prompt=prompt, allowed_token_ids=_FEW, max_tokens=4, **fields)
    return sorted(ids) == others


def _picks(
    served: Served, merit: Callable[[torch.Tensor], torch.Tensor], **fields: Any
) -> bool:
    """Whether each token has the most `merit` by its logprob, though it is drawn."""
    ids = served.ids(allowed_token_ids=_FEW, temperature=2, seed=0, **fields)
    merits = merit(served.reference.logits(PROMPT, ids)[:, _FEW].log_softmax(1))
    chosen = merits[range(len(ids)), [_FEW.index(id_) for id_ in ids]]
    return bool((merits.amax(1) - chosen).max() < ROUNDING)


def _nearness_to_entropy(logprobs: torch.Tensor) -> torch.Tensor:
    entropy = -(logprobs.exp() * logprobs).sum(1, keepdim=True)
    return -(logprobs + entropy).abs()
