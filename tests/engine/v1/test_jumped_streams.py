"""A stream gives with jumps what it gives without, to each parser that upstream has."""

import asyncio
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoints import EOS, make_tokenizer
from engines import RELEASE
from parser_formats import ANSWER, ARGUMENTS, CALLS, NAME, THOUGHT, THOUGHTS, tokenized
from routes import CHAT, MESSAGES, RESPONSES, send
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists

pytestmark = pytest.mark.once

PROMPT = [1]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}]
THINKING = {"thinking": True, "enable_thinking": True, "reasoning_effort": "high"}


def front_end(tokenizer, jumps, n, options):
    """Upstream's output processor with one request, its queue, and its sequences."""
    params = SamplingParams(
        n=n,
        output_kind=RequestOutputKind.DELTA,
        structured_outputs=StructuredOutputsParams(regex=".*"),
        **{"skip_special_tokens": False} | options,
    )

    def request(name):
        unset = dict.fromkeys(EngineCoreRequest.__struct_fields__[:9])
        given = {"request_id": name, "prompt_token_ids": PROMPT, "arrival_time": 0}
        given |= {"sampling_params": params, "external_req_id": "id"}
        return EngineCoreRequest(**unset | given)

    stats = "log_stats" if RELEASE == "0.34.0" else "collect_stats"
    outputs = OutputProcessor(tokenizer, **{stats: False})
    queue = RequestOutputCollector(params.output_kind, "id")
    if jumps:
        from vllm.constraints.v1.frontend.jump_streams import splitting_jumps

        config = SimpleNamespace(jump_forward=True, logprobs_mode="processed_logprobs")
        owner = SimpleNamespace(model_config=config, output_processor=outputs)
        queue = splitting_jumps(queue, request("id"), owner)
    parent = ParentRequest(request("id")) if n > 1 else None
    names = [parent.get_child_info(i)[0] for i in range(n)] if parent else ["id"]
    for index, name in enumerate(names):
        outputs.add_request(request(name), None, parent, index, queue)
    return outputs, queue, names


def step_output(name, ids, width):
    """The output, and what else `process_outputs` takes for it.

    Ids that 3 does not divide count as jumped, if they end the step.
    """
    step, more = EngineCoreOutput(name, ids), {}
    while step.num_jumped_tokens < len(ids) and ids[-1 - step.num_jumped_tokens] % 3:
        step.num_jumped_tokens += 1
    if width is not None:
        rows = np.array(ids)[:, None] + np.arange(width + 1)
        ranks = np.ones(len(ids), int)
        logprobs = LogprobsLists(rows, (-rows / 7).astype("f"), ranks)
        if hasattr(step, "new_logprobs"):
            step.new_logprobs = logprobs
        else:
            more["packed_logprobs"] = logprobs._replace(cu_num_generated_tokens=[0])
        offsets = np.arange(len(ids) + 1) * (width + 1)
        step.new_sampling_mask = SamplingMaskLists(rows.ravel(), offsets)
    return step, more


def deltas(tokenizer, sequences, *, sizes=(1,), lag=0, jumps=False, **options):
    """For each sequence of ids, the text, ids, reason and all else of each part.

    A step brings one of `sizes` tokens. The reader misses it with the chance `lag`.
    """
    outputs, queue, names = front_end(tokenizer, jumps, len(sequences), options)
    rng, left = random.Random(0), dict(zip(names, sequences, strict=True))
    found, counts = [[] for _ in sequences], [0] * len(sequences)
    jumped = [set() for _ in sequences]

    async def read():
        part = None
        while not (part and part.finished):
            part = queue.get_nowait() or await queue.get()
            for each in part.outputs:
                ids = list(each.token_ids)
                rest = [each.stop_reason, each.sampling_mask, each.cumulative_logprob]
                rest += [type(each.logprobs), list(each.logprobs or ())]
                found[each.index].append((each.text, ids, each.finish_reason, rest))
                places = range(counts[each.index], counts[each.index] + len(ids))
                right = [i for i, p in enumerate(places) if p in jumped[each.index]]
                assert each.jumped_positions == right
                counts[each.index] += len(ids)

    async def run():
        reader = asyncio.create_task(read())
        while left:
            for name, ids in list(left.items()):
                size = rng.choice(sizes)
                step, more = step_output(name, ids[:size], options.get("logprobs"))
                index, left[name] = names.index(name), ids[size:]
                end = len(sequences[index]) - len(left[name])
                jumped[index].update(range(end - step.num_jumped_tokens, end))
                if not left[name]:
                    is_eos = ids[-1] == tokenizer.eos_token_id
                    step.finish_reason = FinishReason["STOP" if is_eos else "LENGTH"]
                    del left[name]
                outputs.process_outputs([step], **more)
            if rng.random() >= lag:
                await asyncio.sleep(0)
        await asyncio.wait_for(reader, 60)

    asyncio.run(run())
    return found


def parsed(text, *, tool=None, reasoning=None, **delivery):
    """What the parsers make of the text's stream: reasoning, content and calls."""
    tokenizer, ids = tokenized(text)
    is_harmony = tool == "openai" or reasoning == "openai_gptoss"
    kind = ParserManager.get_parser(tool, reasoning, True, is_harmony=is_harmony)
    request = ChatCompletionRequest(messages=[], tools=TOOLS if tool else None)
    options = THINKING if reasoning else {"enable_thinking": False}
    parser = kind(tokenizer, request.tools, chat_template_kwargs=options)
    (parts,) = deltas(tokenizer, [[*ids, tokenizer.eos_token_id]], **delivery)
    thought, content, calls = "", "", {}
    for part, part_ids, reason, _ in parts:
        delta = parser.parse_delta(
            part, part_ids, request, PROMPT, finished=bool(reason)
        )
        if delta is None:
            continue
        thought += delta.reasoning or ""
        content += delta.content or ""
        for call in delta.tool_calls:
            whole = calls.setdefault(call.index, ["", ""])
            whole[0] += call.function.name or ""
            whole[1] += call.function.arguments or ""
    return thought, content, list(calls.values())


def alike_with_jumps(text, **parsers):
    """What the parsers give for sampled tokens, and so for jumped ones."""
    sampled = parsed(text, **parsers)
    for sizes, lag in [((1000,), 0), ((1, 4, 9), 0), ((1, 2, 5), 0.6)]:
        assert parsed(text, jumps=True, sizes=sizes, lag=lag, **parsers) == sampled
    return sampled


@pytest.mark.parametrize("name", ToolParserManager.list_registered())
def test_each_tool_parser(name):
    _, _, calls = alike_with_jumps(CALLS[name], tool=name)
    right = [] if name == "phi4_mini_json" else [(NAME, ARGUMENTS)]  # It never streams.
    assert [(called, json.loads(arguments)) for called, arguments in calls] == right


@pytest.mark.parametrize("name", ReasoningParserManager.list_registered())
def test_each_reasoning_parser(name):
    thought, content, _ = alike_with_jumps(THOUGHTS[name], reasoning=name)
    right = THOUGHT, ANSWER
    if name == "minimax_m2_append_think":  # It leaves the parsing to the client.
        right = "", f"<think>{THOUGHTS[name]}"
    assert (thought.strip(), content.strip()) == right


def test_a_thought_and_a_call_in_one_jump():
    text = f"<think>{THOUGHT}</think>{CALLS['deepseek_v3']}"
    found = alike_with_jumps(text, tool="deepseek_v3", reasoning="deepseek_r1")
    assert found == (THOUGHT, "", [[NAME, json.dumps(ARGUMENTS)]])


@pytest.mark.parametrize(
    ("role", "name"),
    [("tool", name) for name in ("deepseek_v3", "deepseek_v31", "xlam", "hunyuan_a13b")]
    + [("reasoning", name) for name in ("deepseek_r1", "granite")],
)
def test_the_samples_show_the_fault_in_a_stream_that_is_not_split(role, name):
    text = (CALLS if role == "tool" else THOUGHTS)[name]
    sampled = parsed(text, **{role: name})
    unsplit = (parsed(text, sizes=(n,), **{role: name}) for n in range(2, 30))
    assert any(each != sampled for each in unsplit)


@pytest.mark.parametrize("style", ["llama", "bytes"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": ["mi 😀", "never"]},
        {"stop": ["lo", "da"], "include_stop_str_in_output": True},
        {"stop": "never", "stream_interval": 3},
        {"skip_special_tokens": True, "include_stop_str_in_output": True},
        {"detokenize": False},
        {"logprobs": 0, "stop": ["lo", "da"]},
        {"logprobs": 2, "stream_interval": 3},
        {"logprobs": 1, "flat_logprobs": True, "stream_interval": 2},
    ],
    ids=json.dumps,
)
def test_the_parts_are_those_of_sampled_tokens(style, options):
    """With characters that span tokens, and sequences that end in different ways."""
    tokenizer = make_tokenizer(1000, style=style)
    texts = ["bada 漢字 kelo mi 😀 sü vé", "kemi<s> 😀😀 tu", "ba"]
    first, *others = (tokenizer.encode(t, add_special_tokens=False) for t in texts)
    sequences = [first, *([*ids, EOS] for ids in others)]
    for chosen in (sequences, sequences[:1]):
        sampled = deltas(tokenizer, chosen, **options)
        assert len(sampled[0]) > 1
        for sizes, lag in [((1000,), 0), ((1, 2, 5), 0), ((1, 3), 0.5), ((1,), 1)]:
            delivery = {"jumps": True, "sizes": sizes, "lag": lag}
            assert deltas(tokenizer, chosen, **delivery, **options) == sampled


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_route_parses_each_jumped_token(full_server, route):
    forced = "QRSTUVWXYZ"  # A token for each letter.
    spec = {"name": "regex", "args": {"pattern": f"[A-H]{forced}"}}
    fields = {"logits_processors": [spec], "stream": True}
    fields["max_output_tokens" if route == RESPONSES else "max_tokens"] = 20
    before = full_server.metric("jump_forward_tokens_total")
    status, text = send(full_server, route, fields)
    assert status == 200 and all(f'":"{letter}"' in text for letter in forced), text
    assert full_server.metric("jump_forward_tokens_total") - before >= len(forced)
