"""One engine of `make bench SUITE=tools`. It takes turns as `bench_engine.py` does.

Its argument names its work. Requests are what the hermes parser makes of them.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import extraction
from bench_engine import MODEL, engine_options, take_turns
from bench_inputs import new_tools, tool
from bench_jumps import generate, story
from extraction import SENTENCES, prompt, start_engine
from orders import ORDER, check_order
from tool_requests import MARKERS, ToolRequest, tokenizer_with_markers
from vllm import LLM, SamplingParams

BATCH, TOKENS, TOOLS = 32, 48, 8


def steps(llm: LLM) -> Iterator[float]:
    """The engine's steps for one required call with six short arguments."""
    request = ToolRequest(
        "hermes",
        llm.get_tokenizer(),
        tools=[tool("record_order", ORDER, strict=True)],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    )
    core = llm.llm_engine.engine_core.engine_core
    first = core.num_executed_steps
    asked = [prompt(f"Record this order: {SENTENCES[0]}")]
    _, (output,) = yield from generate(llm, asked, request.params(200))
    print(json.dumps(output.text), flush=True)
    (arguments,) = request.arguments(output.text, list(output.token_ids))
    check_order(arguments)
    yield core.num_executed_steps - first


def free_text(llm: LLM, options: SamplingParams) -> Iterator[float]:
    """Tokens per second, for a batch that calls no tool."""
    assert options.structured_outputs.structural_tag
    prompts = [f"Chapter {n}. Once upon a time" for n in range(BATCH)]
    seconds, outputs = yield from generate(llm, prompts, options)
    for output in outputs:
        assert len(output.token_ids) == TOKENS and MARKERS[0] not in output.text, output
    yield BATCH * TOKENS / seconds


def main() -> None:
    work, folder = sys.argv[2], Path("markers")
    if work == "steps":
        tokenizer = tokenizer_with_markers(extraction.MODEL, folder)
        llm = start_engine(jumps=True, tokenizer=tokenizer)
        does = partial(steps, llm)
    else:
        tokenizer = tokenizer_with_markers(MODEL, folder)
        llm = LLM(tokenizer=tokenizer, **engine_options())
        request = ToolRequest(
            "hermes",
            llm.get_tokenizer(),
            tools=new_tools(TOOLS, strict=True),
            tool_choice="auto",
            temperature=0,
        )
        does = partial(free_text, llm, request.params(TOKENS))
    first_token = partial(story, llm, SamplingParams(max_tokens=1))
    take_turns({"first_token": first_token, work: does})


if __name__ == "__main__":
    main()
