import pytest

from checkpoints import EOS
from engines import RELEASE, engine, generate, greedy
from scenarios import expected
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

IDS = list(range(3, 1100))
INF = float("inf")


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint(1100, 1100, 1100, eos_token_id=[EOS, 0])) as llm:
        yield llm


def word(llm):
    """A token that is a bad word all by itself."""
    tokenizer = llm.get_tokenizer()
    return next(
        i for i in range(400, 500) if tokenizer.encode(tokenizer.decode(i)) == [i]
    )


SERVED = [
    {"allowed_token_ids": IDS[:1024]},
    {"logit_bias": dict.fromkeys(IDS[:1024], 1.0)},
    {"stop_token_ids": IDS[:126], "min_tokens": 2},
    {"stop_token_ids": IDS[:127], "ignore_eos": False},
    {"seed": 2**63 - 2, "n": 2},
    {"seed": -(2**63)},
    {"top_k": 2**70},
    {"max_tokens": 2**31, "allowed_token_ids": [EOS], "ignore_eos": False},
    {"repetition_penalty": 1e-30, "temperature": 0.01},
    {"repetition_penalty": 1e30, "top_p": 1e-50},
    {"allowed_token_ids": [EOS, 77], "min_tokens": 2},
]
REFUSED = [
    ({"allowed_token_ids": IDS[:1025]}, "1025 entries; the limit is 1024"),
    ({"logit_bias": dict.fromkeys(IDS[:1025], 1.0)}, "1025 entries; the limit is 1024"),
    (
        {"stop_token_ids": IDS[:127], "min_tokens": 2},
        "129 entries together with .* EOS.* 128",
    ),
    ({"seed": 2**63 - 1, "n": 2}, "seed must be between"),
    ({"seed": 2**64}, "seed must be between"),
    ({"repetition_penalty": 1e-50}, "repetition_penalty must be between"),
    ({"logit_bias": {5: float("nan")}}, "NaN"),
    (
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        "no token.*allowed_token_ids, min_tokens",
    ),
    ({"allowed_token_ids": [7], "logit_bias": {7: -INF}}, "no token.*logit_bias"),
    ({"allowed_token_ids": [7], "logit_bias": {7: -1e39}}, "no token.*logit_bias"),
    ({"bad_words": ["\ud800"]}, "valid Unicode"),
]
if RELEASE == "0.34.0":  # Upstream limits them only with min_tokens.
    SERVED.append({"stop_token_ids": IDS[:1000], "ignore_eos": False})
else:
    REFUSED.append(({"stop_token_ids": IDS[:128], "ignore_eos": False}, "129 entries"))


@pytest.mark.parametrize("options", SERVED, ids=lambda options: "-".join(options))
def test_at_a_limit(llm, options):
    for output in generate(llm, **{"max_tokens": 2} | options):
        assert output.finish_reason in ("length", "stop")
        assert output.token_ids and max(output.token_ids) < 1100


@pytest.mark.parametrize(
    ("options", "message"), REFUSED, ids=lambda x: "-".join(x)[:40]
)
def test_past_a_limit(llm, options, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, **options)
    assert len(greedy(llm, count=1)) == 1


def test_bad_words_that_leave_no_token(llm):
    token = word(llm)
    text = llm.get_tokenizer().decode(token)
    for bad, count in ((text, 1), (f"{text} {text}", 2)):
        with pytest.raises(VLLMValidationError, match="no token.*bad_words"):
            greedy(llm, count=count, allowed_token_ids=[token], bad_words=[bad])
    options = {"allowed_token_ids": [token], "bad_words": [f"{text} {text}"]}
    assert greedy(llm, count=1, **options) == [token]


def test_a_grammar_that_leaves_no_token(llm):
    grammar = StructuredOutputsParams(choice=["123"])
    (output,) = generate(llm, structured_outputs=grammar, allowed_token_ids=[word(llm)])
    assert output.finish_reason == "error" and not output.token_ids
    assert "leave no token" in output.stop_reason


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"allowed_token_ids": [*IDS[:900], *IDS[:125]]}, "the limit is 1024"),
        ({"logit_bias": dict.fromkeys(range(1025), -1)}, "the limit is 1024"),
        ({"stop_token_ids": IDS[:128], "min_tokens": 1}, "the limit is 128"),
        ({"seed": 2**63 - 1, "n": 2}, "seed must be between"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "no token"),
    ],
)
def test_over_http(server, body, message):
    answer = server.complete(**body)
    assert answer.status_code == 400 and message in answer.text
    answer = server.complete(temperature=0, return_token_ids=True)
    assert answer.json()["choices"][0]["token_ids"] == expected(count=4)


class TestLongPrompts:
    @pytest.mark.parametrize("length", [256, 257])
    def test_too_long_for_the_context(self, llm, length):
        with pytest.raises(VLLMValidationError, match=f"(?s)(?=.*{length})(?=.*256)"):
            generate(llm, [300] * length)
        assert len(greedy(llm, [300] * 255)) == 1

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("max_tokens", [None, 4])
    @pytest.mark.parametrize("length", [256, 257])
    def test_over_http(self, server, length, max_tokens, stream):
        answer = server.complete([300] * length, max_tokens=max_tokens, stream=stream)
        message = answer.json()["error"]["message"]
        assert answer.status_code == 400 and str(length) in message and "256" in message
        if (length, max_tokens) == (256, None):
            assert "(256 tokens) fills the model's context (256 tokens)" in message

    def test_a_context_too_long_for_the_cache_stops_the_start(self, padded):
        with (
            pytest.raises(ValueError, match=r"(?s)256.*\b96\b"),
            engine(padded, block_size=32, num_gpu_blocks_override=4),
        ):
            pass

    def test_the_smallest_cache_serves_or_refuses_every_prompt(self, padded):
        options = {"block_size": 32, "num_gpu_blocks_override": 4, "max_model_len": -1}
        with engine(padded, **options) as llm:
            longest = llm.model_config.max_model_len
            assert longest < 256
            assert len(greedy(llm, [300] * (longest - 2), 8)) == 2
            with pytest.raises(
                VLLMValidationError, match=f"(?s)(?=.*200)(?=.*{longest})"
            ):
                generate(llm, [300] * 200)


@pytest.mark.once
def test_get_tokenizer(llm):
    """`AsyncLLM`'s is checked where one is running, in test_request_errors.py."""
    from vllm import AsyncLLMEngine, LLMEngine
    from vllm.v1.engine.async_llm import AsyncLLM

    assert isinstance(llm.llm_engine, LLMEngine) and AsyncLLMEngine is AsyncLLM
    for owner in (llm, llm.llm_engine):
        assert owner.get_tokenizer().eos_token == "</s>"
