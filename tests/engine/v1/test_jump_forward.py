"""The jump-forward patch. `test_ranks.py` has it on two ranks and on Ray."""

import json
import random

import pytest
from PIL import Image

from adapters import LORA, save_adapter
from checkpoints import EOS, save_architecture
from engines import NGRAM, PROMPT, engine, greedy, metric, run_together
from jumps import (
    NO_JUMPS,
    PROCESSED,
    TOKENIZER,
    check_drawn_requests,
    draw_constraint,
    jumped,
    own_logprobs,
)
from processors import spec
from routes import BATCH, CHAT, COMPLETIONS, TOKENS, send, streamed_choices
from scenarios import expected
from test_reasoning import chat, text
from thinking import THOUGHT, prompt
from vision import save_vision_model
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

ON = {"jump_forward": True, "disable_log_stats": False}
TEXT = "QRSTUVWXYZ" * 2
PATTERN = f"[A-H]{TEXT}[A-H]{{3}}"
FORCED = spec("regex", pattern=PATTERN)


def steps_and_output(llm, *processors, prompt=PROMPT, **options):
    """How many steps the model ran for one request, and the completion."""
    core = llm.llm_engine.engine_core.engine_core
    options = {"logits_processors": list(processors), "max_tokens": 40} | options
    before = core.num_executed_steps
    ((output,),) = run_together(llm, (prompt, options))
    return core.num_executed_steps - before, output


def test_forced_text_takes_no_steps(padded, runner):
    with engine(padded, **ON) as llm:
        steps, output = steps_and_output(llm, FORCED)
        assert jumped(llm) == len(TEXT) + 1  # With the EOS.
        all_steps, plain = steps_and_output(llm, FORCED, **NO_JUMPS)
    assert output.token_ids == plain.token_ids and output.token_ids[-1] == EOS
    # Under async scheduling, a step is in flight at the jump and at the end.
    assert (steps, all_steps) == ((4, 25) if runner == "cpu" else (6, 26))


class TestOneEngine:
    MASKED = TOKENIZER.convert_tokens_to_ids("ke")

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        options = {"max_model_len": 96, "masked_token_ids": [cls.MASKED]}
        config = {"backend": "guidance"}
        with engine(padded, **ON, **options, structured_outputs_config=config) as llm:
            yield llm

    def test_drawn_requests(self, llm):
        check_drawn_requests(llm, seed=1)

    def test_the_tokenizers_own_ids(self, llm):
        words = " bada milo süpo"
        _, output = steps_and_output(llm, spec("regex", pattern=f"[A-H]{words}"))
        assert list(output.token_ids)[1:] == [*TOKENIZER.encode(words), EOS]

    def test_a_masked_id_is_not_forced(self, llm):
        assert self.MASKED in TOKENIZER.encode("QQQkeQQQ")
        _, output = steps_and_output(llm, spec("regex", pattern="[A-H]QQQkeQQQ"))
        assert output.text[1:] == "QQQkeQQQ" and self.MASKED not in output.token_ids

    def test_the_context_ends_within_a_jump(self, llm):
        _, output = steps_and_output(llm, FORCED, prompt=[300] * 90)
        assert (output.text[1:], output.finish_reason) == (TEXT[:5], "length")

    def test_eos_is_not_the_end_if_it_is_ignored(self, llm):
        ids = greedy(llm, count=27, logits_processors=[FORCED])
        assert TOKENIZER.decode(ids[1:21]) == TEXT and ids[24:] == [EOS] * 3

    def test_two_constraints(self, llm):
        second = spec("regex", pattern="[A-Z]{21}AB[A-H]")
        steps, output = steps_and_output(llm, FORCED, second)
        assert output.text[1:-1] == f"{TEXT}AB" and steps < 10
        _, output = steps_and_output(llm, FORCED, spec("regex", pattern=".QRSA.*"))
        assert output.text[1:] == "QRS" and "left no token" in output.stop_reason

    def test_structured_outputs_on_the_guidance_backend(self, llm):
        asked = {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}
        steps, output = steps_and_output(llm, **asked)
        _, plain = steps_and_output(llm, **asked, **NO_JUMPS)
        assert output.token_ids == plain.token_ids and steps < 10

    def test_a_request_with_other_wishes_does_not_jump(self, llm):
        wishes = [
            {"logprobs": 0},
            {"min_tokens": 2},
            {"bad_words": ["X"]},
            {"allowed_token_ids": list(range(259))},
            {"logit_bias": {5: -100}},
            {"logits_processors": [FORCED, spec("ban_tokens", ids=[5])]},
            {"logits_processors": [lambda ids, logits: logits, FORCED]},
        ]
        before = jumped(llm)
        asked = {"logits_processors": [FORCED], "max_tokens": 4}
        results = run_together(llm, *((PROMPT, asked | wish) for wish in wishes))
        assert [output.text[1:] for (output,) in results] == ["QRS"] * len(wishes)
        assert len(results[0][0].logprobs) == 4 and jumped(llm) == before

    def test_raw_logprobs_follow_a_standard_field_but_no_spec(self, llm):
        standard = {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}
        _, of_field = steps_and_output(llm, **standard, logprobs=0, max_tokens=3)
        _, of_spec = steps_and_output(llm, FORCED, logprobs=0, max_tokens=3)
        assert own_logprobs(of_field)[1] == 0 and own_logprobs(of_spec)[1] < -1
        assert not of_field.jumped_positions

    def test_prompt_logprobs_do_not_prevent_a_jump(self, llm):
        asked = {"logits_processors": [FORCED], "prompt_logprobs": 1, "max_tokens": 24}
        params = [SamplingParams(**asked, **more) for more in ({}, NO_JUMPS)]
        result, plain = llm.generate([PROMPT] * 2, params, use_tqdm=False)
        assert result.outputs[0].jumped_positions == list(range(1, 21))
        assert len(result.prompt_logprobs) == len(PROMPT)
        for i, token_id in enumerate(PROMPT[1:], 1):
            found, right = (r.prompt_logprobs[i][token_id] for r in (result, plain))
            assert found.logprob == pytest.approx(right.logprob, abs=1e-3)

    def test_a_huge_forced_text_harms_no_other_request(self, llm):
        huge, endless = (
            (PROMPT, {"logits_processors": [spec("regex", pattern=f"Z{{{count}}}")]})
            for count in (40_000, 10**8)
        )
        *sampled, (bystander,) = run_together(
            llm, huge, endless, (PROMPT, endless[1] | NO_JUMPS), (PROMPT, {})
        )
        assert [output.text for (output,) in sampled] == ["Z" * 6] * 3
        assert list(bystander.token_ids) == expected()
        ((again,),) = run_together(llm, (PROMPT, endless[1] | NO_JUMPS))
        assert again.text == "Z" * 6

    @pytest.mark.parametrize("what", ["preempt", "abort"])
    def test_between_a_jump_and_its_step(self, llm, what):
        _, plain = steps_and_output(llm, FORCED)
        core, results = llm.llm_engine, []
        params = SamplingParams(
            temperature=0, max_tokens=40, logits_processors=[FORCED]
        )
        core.add_request("0", {"prompt_token_ids": PROMPT}, params)
        while not results:
            results += core.step()
        assert len(results[0].outputs[0].token_ids) == 1 + len(TEXT)
        if what == "preempt":
            assert llm.reset_prefix_cache(reset_running_requests=True)
        else:
            core.abort_request(["0"])
            core.add_request("0", {"prompt_token_ids": PROMPT}, params)
        while core.has_unfinished_requests():
            results += core.step()
        assert results[-1].outputs[0].token_ids == plain.token_ids


def test_chunks_preemption_and_the_prefix_cache(padded):
    options = {"num_gpu_blocks_override": 4, "block_size": 32, "max_model_len": 96}
    with engine(padded, **ON, **PROCESSED, **options, max_num_batched_tokens=8) as llm:
        check_drawn_requests(llm, seed=2, count=3, prompt_sizes=(24, 30))
        assert metric(llm, "num_preemptions") > 0
        # The next turn of a chat finds the jumped tokens' keys and values.
        prompt = list(range(400, 420))
        _, output = steps_and_output(llm, FORCED, prompt=prompt)
        prompt += output.token_ids
        params = SamplingParams(temperature=0, max_tokens=4)
        (result,) = llm.generate([prompt], params, use_tqdm=False)
    assert result.num_cached_tokens == 32
    assert list(result.outputs[0].token_ids) == expected(prompt, 4)


@pytest.mark.gpu_runner
@pytest.mark.parametrize("is_async", [True, False])
def test_speculation(padded, checkpoint, is_async):
    """A model that drafts for itself is always right, if it has followed the jump."""
    same = checkpoint(1000, 1000, 1000)
    drafter = {"method": "draft_model", "model": same, "num_speculative_tokens": 2}
    options = {"speculative_config": drafter if is_async else dict(NGRAM)} | PROCESSED
    with engine(padded, **ON, **options, async_scheduling=is_async) as llm:
        check_drawn_requests(llm, seed=3, count=3)
        if is_async:
            before = metric(llm, "spec_decode_num_accepted_tokens")
            steps_and_output(llm, spec("regex", pattern="(?s)BQRSTUV.*"), max_tokens=14)
            assert metric(llm, "spec_decode_num_accepted_tokens") - before == 4


def test_positions_after_an_image(tmp_path):
    """With M-RoPE, an image takes fewer positions than tokens."""
    save_vision_model(tmp_path)
    prompt = {
        "prompt": "ba<|vision_start|><|image_pad|><|vision_end|>da",
        "multi_modal_data": {"image": Image.new("RGB", (112, 112), "red")},
    }
    asked = {"logits_processors": [spec("regex", pattern=f"[A-H]{TEXT}[A-Z]{{8}}")]}
    limits = {"limit_mm_per_prompt": {"image": 1, "video": 0}}
    with engine(str(tmp_path), **ON, **limits) as llm:
        asked["max_tokens"] = 40
        (output,), (plain,) = run_together(
            llm, (prompt, asked), (prompt, asked | NO_JUMPS)
        )
        assert output.token_ids == plain.token_ids and jumped(llm) == len(TEXT) + 1


def test_reasoning_stays_free(thinker):
    with engine(thinker, **ON, reasoning_parser="deepseek_r1") as llm:
        answer = spec("choice", choices=["YES INDEED"])
        output = chat(llm, prompt("talk"), answer)
        assert text(output) == f"<think>{THOUGHT}</think>YES INDEED"
        assert jumped(llm) == len("YES INDEED") + 1
        rng = random.Random(4)
        for is_schema in (False, True):
            constraint, is_valid = draw_constraint(rng, is_schema)
            output = chat(llm, prompt("talk"), constraint, max_tokens=60)
            thought, answer = text(output).split("</think>")
            assert thought == f"<think>{THOUGHT}" and is_valid(answer)


def test_beside_an_adapter(padded, tmp_path):
    """Its head chooses the letter after the jump."""
    letters = TOKENIZER.convert_tokens_to_ids(["<0x59>", "<0x5A>"])
    adapter = save_adapter(tmp_path, padded, favours=letters)
    asked = spec("regex", pattern=f"[A-H]{TEXT}[A-Z]")
    params = SamplingParams(temperature=0, max_tokens=40, logits_processors=[asked])
    with engine(padded, **ON, **LORA) as llm:
        results = llm.generate([PROMPT] * 2, params, lora_request=[adapter, None])
        assert jumped(llm) == 2 * (len(TEXT) + 1)
    tuned, base = (result.outputs[0].token_ids[-2] for result in results)
    assert tuned in letters and base not in letters


def test_streams_and_usage_over_http(full_server):
    def stream(**body):
        body = {"guided_regex": PATTERN, "temperature": 0, "stream": True} | body
        body |= {"max_tokens": 40, "stream_options": {"include_usage": True}}
        lines = full_server.complete(**body).text.split("\n\n")[:-2]
        *parts, last = (json.loads(line.removeprefix("data: ")) for line in lines)
        texts = [part["choices"][0]["text"] for part in parts]
        return "".join(texts), last["usage"]["completion_tokens"], len(parts)

    before = full_server.metric("jump_forward_tokens_total")
    whole, num_tokens, num_parts = stream()
    assert (whole, num_tokens) == stream(**NO_JUMPS)[:2] and num_parts == num_tokens
    assert full_server.metric("jump_forward_tokens_total") - before == len(TEXT) + 1
    assert stream(stop="UV")[:2] == (f"{whole[0]}QRST", 7)
    constraint, is_valid = draw_constraint(random.Random(5), is_schema=True)
    assert is_valid(stream(guided_regex=None, logits_processors=[constraint])[0])


@pytest.mark.once
def test_choices_list_their_jumped_positions(full_server):
    def choices(route, **fields):
        asked = {"structured_outputs": {"regex": PATTERN}, "max_tokens": 40}
        fields |= {"sampling_params": asked} if route == TOKENS else asked
        status, text = send(full_server, route, fields)
        assert status == 200, text
        is_stream = fields.get("stream")
        return streamed_choices(text) if is_stream else json.loads(text)["choices"]

    right = [*range(1, 21), 24]
    for route in (COMPLETIONS, CHAT, BATCH, TOKENS):
        for choice in choices(route, return_token_ids=True):
            assert choice["jumped_positions"] == right
    for route in (COMPLETIONS, CHAT, TOKENS):
        parts = choices(route, return_token_ids=True, stream=True)
        found = [p.get("jumped_positions") for p in parts if p.get("token_ids")]
        assert found == [[0] if i in right else None for i in range(25)]
    # Without tokens to refer to, or without jumps, a response is as on stock.
    for fields in ({}, {"stream": True}, {"return_token_ids": True} | NO_JUMPS):
        for route in (COMPLETIONS, CHAT):
            assert "jumped_positions" not in str(choices(route, **fields))


@pytest.mark.once
def test_a_set_up_that_cannot_jump_says_so_and_serves(padded, log):
    scheduler = "vllm.v1.core.sched.scheduler.Scheduler"
    with engine(padded, **ON, scheduler_cls=scheduler) as llm:
        steps, output = steps_and_output(llm, FORCED)
    assert output.text[1:-3] == TEXT and steps == 25
    (line,) = log("jump_forward does not work")
    assert "with a custom scheduler" in line


@pytest.mark.once
def test_a_prefix_language_model_does_not_jump(tmp_path, log):
    save_architecture(tmp_path, "hrm_text", head_dim=64)
    with engine(str(tmp_path), **ON):
        (line,) = log("jump_forward does not work")
    assert "a prefix language model" in line
