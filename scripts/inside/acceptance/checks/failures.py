"""Checks that one request cannot harm the server, or other requests."""

from costly import endless_for_xgrammar, nested

from ..plugins import CAUSE, RAISE
from ..served import PROMPT, Served, require, require_model, require_refusal
from ..threads import in_background, meanwhile


def limits(served: Served) -> None:
    """Too many ids, and a value that is nested too deeply, are refused."""
    many = served.send(allowed_token_ids=list(range(1025)))
    require_refusal(many, "the limit is 1024", "A request with 1,025 allowed ids")
    deep = served.send(kv_transfer_params=nested(600))
    require_refusal(deep, "nested deeper", "A value of 600 levels")
    served.require_own_model()


def slow_constraint(served: Served) -> None:
    """A schema that takes minutes is refused, and another constraint is served."""
    slow = {"json": endless_for_xgrammar()}
    answer = in_background(served.send, patience=45, structured_outputs=slow)
    (choice,) = served.choices(patience=45, structured_outputs={"regex": "7"})
    require_refusal(answer.result(), "too costly to compile", "A slow schema")
    require(choice["text"] == "7", f"Another request got {choice['text']!r}.")


def failing_request(served: Served) -> None:
    """Options that leave no token, and a processor that raises, fail one request."""
    with meanwhile(served.ids, ignore_eos=True) as others:
        stuck = served.send(structured_outputs={"regex": "7"}, allowed_token_ids=[700])
        raising = served.send(logits_processors=[{"name": RAISE}], ignore_eos=True)
    require_refusal(stuck, "no token", "A request whose options conflict")
    require_refusal(raising, CAUSE, "A request whose processor raises")
    for ids in {*map(tuple, others)}:
        require(len(ids) == 5, f"Another request ended after {len(ids)} tokens of 5.")
        require_model(served.reference, PROMPT, list(ids))
    served.require_own_model()
