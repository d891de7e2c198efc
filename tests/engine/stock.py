"""Run by another Python, such as stock's: greedy tokens for a JSON list of jobs."""

import json
import sys
from pathlib import Path

import vllm
from engines import engine, greedy


def tokens(llm, prompt):
    try:
        return greedy(llm, prompt)
    except TypeError:  # How 0.3.3 meets a padding id.
        llm.llm_engine.abort_request(str(llm.request_counter.counter - 1))
        return "TypeError"


if __name__ == "__main__":
    jobs, results = json.loads(sys.argv[1]), []
    for model, prompts in jobs:
        try:
            with engine(model) as llm:
                results.append([tokens(llm, prompt) for prompt in prompts])
        except AssertionError:
            results.append("AssertionError")
    Path(sys.argv[2]).write_text(json.dumps([vllm.__version__, results]))
