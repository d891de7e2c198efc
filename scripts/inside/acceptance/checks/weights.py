"""Checks of padding, checkpoints, adapters and draft models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..models import CAT, DOG, GROWN, TOKENS
from ..served import Served, accepted, require, require_model
from ..threads import meanwhile


def padding(served: Served) -> None:
    """No id without a token is sampled, before and after an update that adds tokens."""
    highest = _highest_id(served)
    require(highest < TOKENS, f"It sampled id {highest}, of {TOKENS} tokens.")
    with _weights_of(served, served.models.grown):
        highest = _highest_id(served)
    fault = f"After an update to {GROWN} tokens, the highest id was {highest}."
    require(TOKENS <= highest < GROWN, fault)


def mismatched_rows(served: Served) -> None:
    """The server was started with a checkpoint that has more rows than its config."""
    served.require_own_model()


def draft_model(served: Served) -> None:
    """The server was started with a draft of fewer rows, whose tokens it accepts."""
    before = served.metric("spec_decode_num_accepted_tokens_total")
    served.require_own_model()
    after = served.metric("spec_decode_num_accepted_tokens_total")
    require(after > before, "No draft was accepted.")


def added_tokens(served: Served) -> None:
    """An adapter's template, rows and tokens serve its requests, and no others."""
    models = served.models
    named = {"lora_name": "pets", "lora_path": str(models.pets)}
    accepted(served.post("/v1/load_lora_adapter", named))
    chat = {"model": "pets", "messages": [{"role": "user", "content": "bada"}]}
    options = {"temperature": 0, "max_tokens": 5, "return_token_ids": True}
    with meanwhile(_highest_id, served) as others:
        answer = accepted(served.post("/v1/chat/completions", chat | options)).json()
    require(max(others) < TOKENS, "Another request got an id that has no token.")
    prompt, output = answer["prompt_token_ids"], answer["choices"][0]["token_ids"]
    require([prompt[0], prompt[-1]] == [CAT, DOG], f"Its chat was read as {prompt}.")
    require_model(models.with_pets, prompt, output, range(DOG + 1))
    (choice,) = served.choices(model="pets", allowed_token_ids=[DOG], max_tokens=1)
    require(choice["text"].strip() == "<dog>", f"<dog> came as {choice['text']!r}.")


def broken_checkpoint(served: Served) -> None:
    """Old weights that lie beside a checkpoint's own are not served."""
    own = served.ids(ignore_eos=True)
    with _weights_of(served, served.models.old):
        require(served.ids(ignore_eos=True) != own, "A reload changed no token.")
        served.on_ranks("reload_weights", weights_path=str(served.models.with_old_file))
        served.require_own_model()


def _highest_id(served: Served) -> int:
    choices = served.choices(n=4, temperature=1, seed=0, ignore_eos=True)
    return max(id_ for choice in choices for id_ in choice["token_ids"])


@contextmanager
def _weights_of(served: Served, model: Path) -> Iterator[None]:
    """Have the server load this model's folder, and afterwards its own weights."""
    served.on_ranks("reload_weights", weights_path=str(model))
    try:
        yield
    finally:
        served.on_ranks("reload_weights", weights_path=str(served.models.padded))
