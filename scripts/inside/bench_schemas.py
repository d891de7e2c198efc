"""Judges each instance of a corpus by the masks of this vLLM's `structured_outputs`.

For each schema it reports the `backend` and the instances' `verdicts`, or a `fault`
and its `cause`. A verdict is "allowed" or "blocked". Where only the rule for undeclared
keys blocks a valid instance it is "undeclared", or "typeless" if that rule has taken a
schema without a type for an object's or an array's.
"""

import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from installed import STOCK
from served_schemas import PatchedServer, Served, StockServer
from vllm.v1.structured_output.utils import allocate_token_bitmask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 120
"""For one schema. Stock has no limit of its own."""
OPTIONS: dict[str, Any] = {}
"""Further options of the model, to be set before `server` is first called."""

Serve = Callable[[Any], tuple[Served, Callable[[Any], str]]]
"""Gives a schema as it is served, and what gives the verdict on each of its tests."""


@cache
def server() -> StockServer:
    """This process's own, as the threads of its trials would not survive a fork."""
    return (StockServer if STOCK else PatchedServer)(MODEL, **OPTIONS)


@cache
def bitmask() -> Any:
    return allocate_token_bitmask(1, server().config.model_config.get_vocab_size())


def mask_allows(grammar: Any, token_id: int) -> bool:
    grammar.fill_bitmask(bitmask(), 0)
    return bool(int(bitmask()[0, token_id // 32]) >> token_id % 32 & 1)


def is_generated(served: Served, ids: list[int]) -> bool:
    """Whether each mask allows its token, and the answer then reaches the client."""
    grammar = served.new_grammar()
    for token_id in ids:
        if not mask_allows(grammar, token_id):
            return False
        if not grammar.accept_tokens("", [token_id]):
            failure = getattr(grammar, "failure", None)
            raise RuntimeError(failure or "it rejects a token that its mask allows")
    return served.lets_out(ids)


def is_shown_blocked(served: Served, ids: list[int]) -> bool:
    """Whether the mask bans the first token that the grammar does not accept.

    If so, `is_generated` is false too, and one mask has been enough to show it.
    """
    scout, grammar = served.new_grammar(), served.new_grammar()
    for token_id in ids:
        if not scout.accept_tokens("", [token_id]):
            return not mask_allows(grammar, token_id)
        grammar.accept_tokens("", [token_id])
    return False


def needs_no_type(schema: Any, data: Any) -> bool:
    """Whether the data stays valid if `properties` and `items` imply their types."""
    draft = validators.validator_for(schema, default=Draft202012Validator)

    def implying(keyword: str, kind: type) -> Any:
        def check(this: Any, value: Any, instance: Any, part: Any) -> Iterator[Any]:
            if "type" not in part and not isinstance(instance, kind):
                yield ValidationError(f"{keyword} implies another type")
            yield from draft.VALIDATORS[keyword](this, value, instance, part)

        return check

    kinds = {"properties": dict, "items": list}
    strict = validators.extend(draft, {k: implying(k, t) for k, t in kinds.items()})
    try:
        # With no registry of its own, it would download the target of a `$ref`.
        return bool(strict(schema, registry=Registry()).is_valid(data))
    except Exception:  # Such as a pattern that Python cannot read.
        return True


def verdict(served: Served, schema: Any, test: dict[str, Any]) -> str:
    tokenizer, text = server().tokenizer, json.dumps(test["data"], ensure_ascii=False)
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    if not test["valid"] and is_shown_blocked(served, ids):
        return "blocked"
    if is_generated(served, ids):
        return "allowed"
    with suppress(ValueError, RuntimeError):  # It may be too costly with any keys.
        opened = test["valid"] and served.with_any_keys
        if opened and is_generated(opened(), ids):
            return "undeclared" if needs_no_type(schema, test["data"]) else "typeless"
    return "blocked"


def as_structured_outputs(schema: Any) -> tuple[Served, Callable[[Any], str]]:
    served = server().serve(schema)
    return served, partial(verdict, served, schema)


def judge(entry: dict[str, Any], serve: Serve) -> dict[str, Any]:
    """The schema's report."""
    server()  # Its failure is no refusal.
    try:
        served, verdict_on = serve(entry["schema"])
        mask_allows(served.new_grammar(), 0)
    except Exception as e:
        return {"fault": "refused", "cause": str(e)[:300]}
    try:
        verdicts = list(map(verdict_on, entry["tests"]))
    except Exception as e:
        return {"backend": served.backend, "fault": "failed", "cause": str(e)[:300]}
    return {"backend": served.backend, "verdicts": verdicts}


def judge_all(entries: list[dict[str, Any]], serve: Serve) -> list[dict[str, Any]]:
    """The reports, from a child that is replaced when a schema hangs or crashes it."""
    results: list[dict[str, Any]] = []
    while len(results) < len(entries):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for entry in entries[len(results) :]:
                try:
                    results.append(
                        pool.apply_async(judge, [entry, serve]).get(PATIENCE_SECONDS)
                    )
                except multiprocessing.TimeoutError:
                    results.append({"fault": "refused", "cause": "it does not answer"})
                    break
    return results


if __name__ == "__main__":
    corpus = json.loads(Path(sys.argv[2]).read_text())
    Path(sys.argv[1]).write_text(json.dumps(judge_all(corpus, as_structured_outputs)))
