"""The tokens that extractions take without jumps, here or on the stock CPU build."""

import json
import sys
from pathlib import Path
from typing import Any

from extraction import SENTENCES, params, prompt, start_engine
from orders import ORDER, check_order
from varied_extractions import EXTRACTIONS
from vllm import LLM


def extract(llm: LLM, requests: list[tuple[str, Any]]) -> list[Any]:
    """The completion for each request's text, under its schema."""
    prompts = [prompt(text) for text, _ in requests]
    results = llm.generate(prompts, [params(schema) for _, schema in requests])
    return [result.outputs[0] for result in results]


def naming_the_keys(text: str, schema: Any) -> tuple[str, Any]:
    """The request for it. A model that must guess a key spells it in pieces."""
    return f"Give JSON with the keys {', '.join(schema['properties'])}: {text}", schema


def is_unusual(tokenizer: Any, answer: Any) -> bool:
    """Whether the tokenizer would give other ids for the answer's text."""
    assert answer.finish_reason in ("stop", "length"), answer
    ids = answer.token_ids[:-1] if answer.finish_reason == "stop" else answer.token_ids
    return bool(list(ids) != tokenizer.encode(answer.text, add_special_tokens=False))


def main() -> None:
    llm = start_engine(jumps=False)
    orders = extract(llm, [(f"As JSON: {each}", ORDER) for each in SENTENCES])
    for order in orders:
        check_order(order.text)
    varied = extract(llm, [naming_the_keys(*each) for each in EXTRACTIONS.items()])
    tokenizer = llm.get_tokenizer()
    report = {
        "tokens": sum(len(order.token_ids) for order in orders),
        "varied": len(varied),
        "unusual": [each.text for each in varied if is_unusual(tokenizer, each)],
        "unfinished": sum(each.finish_reason != "stop" for each in varied),
    }
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
