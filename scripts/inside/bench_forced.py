"""Counts the tokens of a corpus's valid instances that jump-forward would append.

The schemas come in the standard field, and the instances are written on one line.
"""

import json
import math
import sys
from pathlib import Path

from transformers import AutoTokenizer

from bench_schemas import MODEL
from vllm.config import StructuredOutputsConfig
from vllm.constraints.compile.compiler import compiler_for
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.constraints.vocabulary import Vocabulary
from vllm.sampling_params import StructuredOutputsParams


def count(
    forced: ForcedTokens, matcher: Matcher, ids: list[int]
) -> dict[str, int] | None:
    """For a model that samples these ids, which end with EOS. None if one is blocked.

    A jump that tokenizes its text in another way counts as saving nothing.
    """
    counts = {"tokens": len(ids), "jumped": 0, "jumps": 0, "other_tokenization": 0}
    next_sampled = 0
    for position, token_id in enumerate(ids[:-1]):
        if not matcher.try_accept(token_id):
            return None
        if position < next_sampled or not (
            jump := forced.find([matcher], token_id, ids[-1], len(ids))
        ):
            continue
        counts["jumps"] += 1
        if jump == ids[position + 1 : position + 1 + len(jump)]:
            counts["jumped"] += len(jump)
            next_sampled = position + 1 + len(jump)
        else:
            counts["other_tokenization"] += 1
    return counts


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    vocabulary = Vocabulary(len(tokenizer), lambda: tokenizer)
    forced, report = ForcedTokens(vocabulary), []
    corpus = json.loads(Path(sys.argv[2]).read_text())
    for entry in corpus:
        given = StructuredOutputsParams(json=json.dumps(entry["schema"]))
        try:
            constraint = constraint_of(given, StructuredOutputsConfig())
            compiled = compiler_for(vocabulary).compile(constraint)
        except LogitsSpecError:  # It falls back to one of stock's backends.
            continue
        for test in filter(lambda test: test["valid"], entry["tests"]):
            text = json.dumps(test["data"], ensure_ascii=False)
            ids = [
                *tokenizer.encode(text, add_special_tokens=False),
                tokenizer.eos_token_id,
            ]
            matcher = Matcher(compiled, vocabulary.table, MaskBudget(math.inf))
            if counts := count(forced, matcher, ids):
                report.append(counts)
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
