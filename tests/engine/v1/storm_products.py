"""Seeded requests on every route that combine width, specs, grammars and adapters."""

from costly import (
    endless_for_llguidance,
    endless_for_xgrammar,
    nested,
    ref_chain,
    words,
)
from engines import PROMPT
from processors import faulty, spec
from routes import (
    BATCH,
    CHAT,
    COMPLETIONS,
    LEAST,
    MESSAGES,
    RESPONSES,
    SCORING,
    TOKENS,
    WITH_SCHEMAS,
    WITH_SPECS,
    with_schema,
)

SERVED, REFUSED, UNKNOWN = 200, 400, 404
MODELS = {"tiny": SERVED, "first": SERVED, "second": SERVED}
MODELS |= {"deleted": REFUSED, "never loaded": UNKNOWN}


def width(rng, route):
    """Each part gives some fields, and the status that they alone should get."""
    if route == SCORING:
        count = rng.choice([1, 20, 65537])
        return {"items": [[300]] * count}, SERVED if count <= 65536 else REFUSED
    if route == BATCH:
        return {"messages": LEAST[BATCH]["messages"] * rng.choice([1, 6])}, SERVED
    if route in (RESPONSES, MESSAGES, TOKENS):
        return {}, SERVED
    n, prompts = rng.choice([(2, 1), (9, 1), (3, 5), (1, 16), (16384, 5), (65, 1024)])
    if route == CHAT:
        return {"n": n if n < 65 else 16385}, SERVED if n < 65 else REFUSED
    status = SERVED if n * prompts <= 65536 else REFUSED
    return {"n": n, "prompt": [PROMPT] * prompts}, status


def specs(rng, route):
    if route not in WITH_SPECS:
        return {}, SERVED
    new = rng.randrange(10**6)
    processors, status = rng.choice(
        [
            ([spec("regex", pattern=f"[a-z]{{3}}{new}")], SERVED),
            ([spec("choice", choices=words(2000, new % 4))], SERVED),
            ([spec("json_schema", schema=ref_chain(new % 20))], SERVED),
            ([spec("ban_tokens", ids=list(range(900, 1000)))] * 16, SERVED),
            ([spec("no_repeat_ngram", size=2), spec("regex", pattern=".*")], SERVED),
            (
                [spec("json_schema", schema=endless_for_llguidance(100 + new % 2))],
                REFUSED,
            ),
            ([spec("json_schema", schema=nested(600))], REFUSED),
            ([faulty("raise", at=0)], REFUSED),
        ]
    )
    return {"logits_processors": processors}, status


def grammar(rng, route):
    if route not in WITH_SCHEMAS:
        return {}, SERVED
    new = rng.randrange(10**6)
    schema, status = rng.choice(
        [
            ({"enum": [f"word {new}"]}, SERVED),
            (ref_chain(new % 20), SERVED),
            ({"type": "integer", "multipleOf": 2 + new % 9}, SERVED),
            ({"enum": words(300, new % 4)}, SERVED),
            (ref_chain(5000), REFUSED),
            (endless_for_xgrammar(100 + new % 2), REFUSED),
            (nested(65), REFUSED),
        ]
    )
    return with_schema(route, schema), status


def free_form(rng, route):
    depth = rng.choice([1, 63, 64, 65, 600])
    name = rng.choice(["kv_transfer_params", "chat_template_kwargs"])
    return {name: nested(depth)}, SERVED if depth <= 64 else REFUSED


def adapter(rng, route):
    name = rng.choice(list(MODELS))
    return {"model": name}, MODELS[name]


def draw_product(rng):
    """The route, the fields, the client's patience if it hangs up, the right statuses.

    With nothing wrong in it, a request must be served. No field holds an address.
    """
    route = rng.choice([COMPLETIONS, COMPLETIONS, CHAT, *LEAST])
    # A spec and a grammar together could leave no token.
    parts = [width, rng.choice([specs, grammar]), free_form, adapter]
    fields, statuses = {}, set()
    for part in rng.sample(parts, rng.randint(1, 3)):
        own, status = part(rng, route)
        fields |= own
        statuses.add(status)
    if route not in (BATCH, SCORING):
        fields["stream"] = rng.random() < 0.4
    patience = rng.random() < 0.1 and rng.uniform(0.01, 0.3)
    return route, fields, patience, statuses - {SERVED} or {SERVED}
