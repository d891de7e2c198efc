"""One engine of `make bench SUITE=jumps`. It takes turns as `bench_engine.py` does."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from bench_engine import take_turns
from extraction import SENTENCES, params, prompt, start_engine
from orders import ORDER, check_order, object_of
from vllm import LLM, SamplingParams

STORY = object_of(story={"type": "string", "minLength": 400})
TOKENS = 48


def generate(
    llm: LLM, prompts: list[str], options: SamplingParams
) -> Generator[float, None, tuple[float, list[Any]]]:
    """Yields 0 after each step. Returns the steps' seconds, and the completions."""
    engine, outputs = llm.llm_engine, dict[str, Any]()
    seconds, begin = 0.0, time.perf_counter()
    for number, text in enumerate(prompts):
        engine.add_request(str(number), text, options)
    while engine.has_unfinished_requests():
        outputs |= {done.request_id: done.outputs[0] for done in engine.step()}
        seconds += time.perf_counter() - begin
        yield 0
        begin = time.perf_counter()
    return seconds, list(outputs.values())


def extraction(llm: LLM, batch: int, before: str = "") -> Iterator[float]:
    """Seconds for the whole batch, with its prompts."""
    prompts = [prompt(f"{before}As JSON: {each}") for each in SENTENCES[:batch]]
    seconds, outputs = yield from generate(llm, prompts, params(ORDER))
    for output in outputs:
        check_order(output.text)
    yield seconds


def story(llm: LLM, options: SamplingParams) -> Iterator[float]:
    """Tokens per second."""
    asked = [prompt("Tell a long story.")]
    seconds, (output,) = yield from generate(llm, asked, options)
    assert len(output.token_ids) == options.max_tokens, output
    yield len(output.token_ids) / seconds


def own_cost(llm: LLM, context: int) -> Iterator[float]:
    """Microseconds per jump in the scheduler and the runner, without the model's."""
    from vllm.v1.core.sched.scheduler import Jumps
    from vllm.v1.worker.cpu import standalone_model_runner as runner

    seconds, num_jumps = 0.0, 0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            nonlocal seconds, num_jumps
            begin = time.perf_counter()
            result = function(*args)
            seconds += time.perf_counter() - begin
            if function.__name__ == "jump_on_cpu":
                num_jumps += len(args[1].jumps or ())
            return result

        return call

    with (
        patch.object(Jumps, "append_forced", timed(Jumps.append_forced)),
        patch.object(Jumps, "send_with", timed(Jumps.send_with)),
        patch.object(runner, "jump_on_cpu", timed(runner.jump_on_cpu)),
    ):
        list(extraction(llm, 1, before=" the" * context))
    yield seconds / num_jumps * 1e6


def main() -> None:
    llm = start_engine(sys.argv[2] == "on", max_model_len=2304)
    for schema in (ORDER, STORY):  # Compiles them, and warms up.
        llm.generate("Warm up", params(schema, max_tokens=3))
    take_turns(
        {
            "first_token": partial(story, llm, SamplingParams(max_tokens=1)),
            "extraction 1": partial(extraction, llm, 1),
            "extraction 16": partial(extraction, llm, 16),
            "free text": partial(story, llm, params(STORY, TOKENS)),
            "context 200": partial(own_cost, llm, 200),
            "context 2000": partial(own_cost, llm, 2000),
        }
    )


if __name__ == "__main__":
    main()
