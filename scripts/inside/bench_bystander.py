"""A stream's longest gap while another request's schema compiles, in seconds."""

import asyncio
import json
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from bench_engine import PROMPT, engine_options
from bench_inputs import SCHEMA, spec
from vllm import SamplingParams
from vllm.constraints.compile.compiler import compiler_for
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logits_specs import LogitsSpec, Registry
from vllm.logits_specs.v1.frontend.requests import make_registry
from vllm.v1.engine.async_llm import AsyncLLM

ROUNDS = 7


def new_schema(fields: int) -> dict[str, Any]:
    """One that no cache has seen."""
    prefix = uuid.uuid4().hex[:4]
    properties = {
        f"{prefix}{n}": {"type": "string", "maxLength": n + 1} for n in range(fields)
    }
    return {"type": "object", "properties": properties, "required": [*properties]}


def seconds_to_compile(registry: Registry, schema: dict[str, Any]) -> float:
    constraint = registry.build(LogitsSpec.from_value(spec(schema))).constraint
    compiler_for(registry.vocabulary).prepare("llguidance")
    start = time.perf_counter()
    compiler_for(registry.vocabulary).compile(constraint)
    return time.perf_counter() - start


async def longest_gap(llm: AsyncLLM, schema: dict[str, Any]) -> float:
    """From when the schema is sent until its request has ended."""
    times: list[float] = []
    under_way = asyncio.Event()

    async def stream() -> None:
        while True:
            params = SamplingParams(max_tokens=200, ignore_eos=True)
            async for _ in llm.generate(PROMPT, params, uuid.uuid4().hex):
                times.append(time.perf_counter())
                under_way.set()

    bystander = asyncio.create_task(stream())
    await under_way.wait()
    params = SamplingParams(max_tokens=2, logits_processors=[spec(schema)])
    async for result in llm.generate(PROMPT, params, uuid.uuid4().hex):
        assert "{".startswith(result.outputs[0].text[:1]), result
    times.append(time.perf_counter())
    bystander.cancel()
    return max(
        later - earlier for earlier, later in zip(times, times[1:], strict=False)
    )


async def main() -> None:
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**engine_options()))
    try:
        registry, fields = make_registry(llm.vllm_config), 2000
        for _ in range(3):  # Toward a second on this machine.
            fields = int(
                fields / seconds_to_compile(registry, new_schema(fields)) ** 0.7
            )
        first = await longest_gap(llm, SCHEMA)
        schemas = [new_schema(fields) for _ in range(ROUNDS)]
        pairs = [
            (await longest_gap(llm, schema), seconds_to_compile(registry, schema))
            for schema in schemas
        ]
    finally:
        llm.shutdown()
    Path(sys.argv[1]).write_text(json.dumps({"first": first, "pairs": pairs}))


if __name__ == "__main__":
    asyncio.run(main())
