"""The adapter-tokenizer patch. The model has 1,032 rows and 1,000 tokens."""

import asyncio
import json
import shutil
import threading
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, ByT5Tokenizer

from adapters import LORA, copy_adapter, save_adapter
from checkpoints import CHAT, EOS, make_tokenizer
from engines import BIAS_WITH_DRAFTS, NGRAM, PROMPT, engine, engine_config
from processors import spec
from vision import save_vision_model
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams, renderer_from_config
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer

START, END, CAT = 1000, 1001, 1002
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}<|im_start|>assistant\n"
)
SHOUT = "{% for m in messages %}{{ m.content | upper }}{% endfor %}!"
MESSAGES = [{"role": "user", "content": "bada <cat>"}]
TEXT = "<|im_start|>bada <cat><|im_end|>"
TO_END = {"logit_bias": {END: 100}}
# An earlier engine has only one of them.
LATER = pytest.mark.since("0.35.0")
BACKENDS = [
    "guidance",
    *(pytest.param(b, marks=LATER) for b in ("xgrammar", "outlines")),
]
SPEAKER = "test_adapter_tokenizer:say"


def chat_tokenizer():
    """As TRL's `clone_chat_template` leaves it, with an ordinary token too."""
    tokenizer = make_tokenizer(1000)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<cat>", *(f"<extra_id_{i}>" for i in range(21))])
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHATML
    return tokenizer


OWN, BASE = chat_tokenizer(), make_tokenizer(1000)


def say(tokenizer, token):
    """A factory for a processor that allows only this token."""
    token_id = tokenizer.convert_tokens_to_ids(token)

    def allow(output_ids, logits):
        logits[token_id] = 1e4
        return logits

    return allow


def chat_ids(tokenizer, messages=MESSAGES, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module")
def bare(padded, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("bare"), padded, targets=["q_proj"])


@pytest.fixture(scope="module")
def adapter_with(bare, tmp_path_factory):
    """Makes an adapter whose folder has this tokenizer, and files by name."""

    def make(tokenizer=None, files=(), **saving):
        folder = tmp_path_factory.mktemp("adapter")
        adapter = copy_adapter(bare, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder, **saving)
        for name, content in dict(files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text)
        return adapter

    return make


@pytest.fixture(scope="module")
def chatty(adapter_with):
    return adapter_with(OWN)


def greedily(**params):
    return SamplingParams(**{"max_tokens": 1, "temperature": 0} | params)


def complete(llm, adapter, prompt=PROMPT, **params):
    params = greedily(**{"max_tokens": 12} | params)
    return llm.generate([prompt], params, lora_request=adapter)[0].outputs[0]


def encoded(llm, adapter, text=TEXT):
    return llm.generate(text, greedily(), lora_request=adapter)[0].prompt_token_ids


def rendered(llm, adapter, messages=MESSAGES, **options):
    (result,) = llm.chat(messages, greedily(), lora_request=adapter, **options)
    return result.prompt_token_ids


def constrained(**fields):
    return {"structured_outputs": StructuredOutputsParams(**fields)}


def test_a_chat_is_rendered_as_in_training(padded, tmp_path):
    """The operator has chosen another tokenizer, which has no template."""
    other = make_tokenizer(990)
    other.chat_template, other.eos_token = None, "<s>"
    other.save_pretrained(tmp_path / "other")
    copied = save_adapter(tmp_path / "copied", padded, BASE, targets=["q_proj"])
    other.add_tokens(["<cat>"])
    other.chat_template = SHOUT + "<cat>"
    own = save_adapter(tmp_path / "own", padded, other, targets=["q_proj"])
    with engine(padded, tokenizer=str(tmp_path / "other"), **LORA) as llm:
        assert rendered(llm, own) == chat_ids(other)
        for adapter in (None, copied):
            with pytest.raises(Exception, match="chat template"):
                rendered(llm, adapter)
        assert complete(llm, copied, logit_bias={1: 100}).stop_reason is None


@pytest.mark.once
def test_a_python_tokenizer(padded, tmp_path):
    tokenizer = ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path / "bytes")
    tokenizer.add_tokens(["<cat>"])
    adapter = save_adapter(tmp_path / "own", padded, tokenizer, targets=["q_proj"])
    with engine(padded, tokenizer=str(tmp_path / "bytes"), **LORA) as llm:
        assert encoded(llm, adapter) == tokenizer.encode(TEXT)
        output = complete(llm, adapter, "a", logit_bias={384: 100}, max_tokens=1)
    assert output.text.strip() == "<cat>"


@pytest.mark.once
def test_a_models_own_renderer_uses_it_on_the_servers_threads(padded, tmp_path):
    mode = {"tokenizer_mode": "deepseek_v32"}
    OWN.save_pretrained(shutil.copytree(padded, tmp_path / "own"))
    renderer = renderer_from_config(engine_config(padded, **mode))
    own = renderer.with_tokenizer(get_tokenizer(tmp_path / "own", **mode))
    params = ChatParams(chat_template_kwargs={"tokenize": True})
    for each in (renderer, own):
        _, prompt = asyncio.run(each.render_messages_async(MESSAGES, params))
        assert (CAT in prompt["prompt_token_ids"]) == (each is own)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded, runner):
        options = {"allowed_logits_processors": [SPEAKER], "jump_forward": True}
        markers = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
        options["reasoning_config"] = markers
        if runner == "gpu" and BIAS_WITH_DRAFTS:
            options["speculative_config"] = dict(NGRAM)
        with engine(padded, **LORA, **options) as llm:
            yield llm

    @pytest.mark.once
    def test_each_prompt_has_its_adapters_tokens(self, llm, chatty, bare):
        adapters, tokenizers = [chatty, None, bare], [OWN, BASE, BASE]
        results = llm.generate([TEXT] * 3, greedily(), lora_request=adapters)
        results += llm.chat([MESSAGES] * 3, greedily(), lora_request=adapters)
        llm.enqueue(TEXT, greedily(), lora_request=chatty)
        llm.llm_engine.add_request("99999", TEXT, greedily(), lora_request=chatty)
        results += llm.wait_for_completion()
        assert [each.prompt_token_ids for each in results] == [
            *(each.encode(TEXT) for each in tokenizers),
            *map(chat_ids, tokenizers),
            *[OWN.encode(TEXT)] * 2,
        ]

    @pytest.mark.once
    def test_an_unchanged_copy_makes_no_tokenizer(self, llm, adapter_with, log):
        """Training scripts also set padding, truncation and an EOS after each text."""
        tokenizer = make_tokenizer(1000)
        tokenizer.pad_token, tokenizer.add_eos_token = "</s>", True
        tokenizer("bada", truncation=True, max_length=2)
        config = {"generation_config.json": {"eos_token_id": [EOS]}}
        adapter = adapter_with(tokenizer, config)
        assert encoded(llm, adapter) == BASE.encode(TEXT)
        renderers = llm.llm_engine.input_processor.adapter_tokens
        assert renderers.renderer_for(adapter) is llm.renderer
        assert not log(adapter.lora_name)

    @pytest.mark.once
    def test_adapters_with_one_tokenizer_share_it(self, llm, chatty, adapter_with):
        twin = adapter_with(OWN, save_jinja_files=False)
        assert rendered(llm, twin) == rendered(llm, chatty)
        renderers = llm.llm_engine.input_processor.adapter_tokens
        assert renderers.renderer_for(twin) is renderers.renderer_for(chatty)

    @pytest.mark.once
    @pytest.mark.parametrize("save_jinja_files", [True, False])
    def test_named_templates(self, llm, adapter_with, save_jinja_files):
        tokenizer = make_tokenizer(1000)
        tokenizer.chat_template = {"default": SHOUT, "tool_use": "mi", "rag": "kelo"}
        adapter = adapter_with(tokenizer, save_jinja_files=save_jinja_files)
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert rendered(llm, adapter) == chat_ids(tokenizer)
        assert rendered(llm, adapter, tools=tools) == BASE.encode("mi")
        assert rendered(llm, adapter, chat_template="rag") == BASE.encode("kelo")

    @pytest.mark.once
    @pytest.mark.parametrize("text", ["", f"\ufeff{CHAT}"], ids=["empty", "marked"])
    def test_a_template_as_an_editor_leaves_it(self, llm, adapter_with, text):
        adapter = adapter_with(files={"chat_template.jinja": text})
        assert rendered(llm, adapter) == chat_ids(BASE)

    @pytest.mark.once
    def test_a_template_without_tools_leaves_those_to_the_base(
        self, llm, adapter_with, monkeypatch
    ):
        bases = "{{ tools[0].function.name }}" + CHAT
        engines = cached_tokenizer_from_config(llm.model_config)
        monkeypatch.setattr(engines, "chat_template", bases)
        adapter = adapter_with(files={"chat_template.jinja": SHOUT + "?"})
        tools = [{"type": "function", "function": {"name": "kelo"}}]
        as_on_stock = chat_ids(BASE, chat_template=bases, tools=tools)
        assert rendered(llm, adapter, tools=tools) == as_on_stock
        own = chat_ids(BASE, chat_template=SHOUT + "?")
        assert rendered(llm, adapter) == rendered(llm, adapter, tools=[]) == own

    @pytest.mark.once
    def test_an_ordinary_token_that_pads_stays_text(self, llm, adapter_with):
        tokenizer = chat_tokenizer()
        tokenizer.add_special_tokens({"pad_token": "a"})
        bias = {tokenizer.pad_token_id: 100}
        assert complete(llm, adapter_with(tokenizer), logit_bias=bias).text == "a" * 12

    def test_a_thinking_budget_has_its_markers(self, llm, adapter_with):
        tokenizer = make_tokenizer(1000)
        tokenizer.add_tokens(["<think>", "</think>"])
        adapters = [adapter_with(tokenizer), None]
        params = greedily(max_tokens=3, thinking_token_budget=0, ignore_eos=True)
        results = llm.generate(["<think>"] * 2, params, lora_request=adapters)
        own, base = (list(each.outputs[0].token_ids) for each in results)
        assert own[0] == 1001 and base == BASE.encode("</think>")[:3]
        params.thinking_token_budget = None  # In the same slots.
        results = llm.generate(["<think>"] * 2, params, lora_request=adapters[0])
        assert all(each.outputs[0].token_ids[0] != 1001 for each in results)

    @pytest.mark.once
    def test_no_step_builds_its_tables_for_jumps(self, llm, adapter_with, monkeypatch):
        from vllm.constraints.v1.core import jump_finder

        def noted(vocabulary, build=jump_finder.ForcedTokens):
            threads.append(threading.current_thread())
            return build(vocabulary)

        threads, tokenizer = [], make_tokenizer(1000)
        monkeypatch.setattr(jump_finder, "ForcedTokens", noted)
        tokenizer.add_tokens(["<jumped>"])
        params = constrained(regex="[0-9](<jumped>){6}")
        output = complete(llm, adapter_with(tokenizer), **params)
        assert output.token_ids[output.jumped_positions[0]] == 1000
        assert len(threads) == 1 and threads != [threading.current_thread()]

    @pytest.mark.once
    def test_a_given_template_wins(self, llm, chatty, monkeypatch, log):
        given = chat_ids(OWN, chat_template=CHAT)
        assert CAT in given and rendered(llm, chatty, chat_template=CHAT) == given
        monkeypatch.setattr(llm, "chat_template", CHAT)
        assert rendered(llm, chatty) == given and log("remove --chat-template")

    @pytest.mark.once
    def test_it_follows_the_folder(self, llm, adapter_with):
        adapter = adapter_with(files={"chat_template.jinja": SHOUT})
        assert rendered(llm, adapter) == chat_ids(BASE, chat_template=SHOUT)
        tokenizer = chat_tokenizer()
        tokenizer.add_tokens(["<only here>"])
        tokenizer.save_pretrained(adapter.lora_path)
        assert rendered(llm, adapter) == chat_ids(OWN)
        shutil.rmtree(adapter.lora_path)
        assert rendered(llm, adapter) == chat_ids(OWN)
        output = complete(llm, adapter, **constrained(choice=["<only here>"]))
        assert output.text == "<only here>" and output.token_ids[-1] in (END, EOS)

    @pytest.mark.once
    def test_it_ends_at_its_eos(self, llm, chatty):
        output = complete(llm, chatty, **TO_END)
        assert (output.finish_reason, output.stop_reason) == ("stop", None)
        assert (list(output.token_ids), output.text) == ([END], "")
        going_on = complete(llm, chatty, ignore_eos=True, **TO_END)
        assert (list(going_on.token_ids), going_on.text) == ([END] * 12, "")
        late = complete(llm, chatty, min_tokens=3, **TO_END)
        assert list(late.token_ids).index(END) == 3
        assert complete(llm, chatty, logit_bias={EOS: 100}).finish_reason == "stop"

    @pytest.mark.once
    def test_eos_ids_without_a_new_token(self, llm, adapter_with):
        tokenizer = make_tokenizer(1000)
        tokenizer.eos_token = "<s>"
        listed = adapter_with(files={"generation_config.json": {"eos_token_id": 500}})
        for adapter, eos in ((adapter_with(tokenizer), 1), (listed, 500)):
            assert len(complete(llm, adapter, logit_bias={eos: 100}).token_ids) == 1
            assert len(complete(llm, None, logit_bias={eos: 100}).token_ids) == 12

    @pytest.mark.once
    def test_bad_words(self, llm, chatty):
        bias = {"logit_bias": {CAT: 100}}
        assert complete(llm, chatty, **bias).text == "<cat>" * 12
        assert CAT not in complete(llm, chatty, bad_words=["<cat>"], **bias).token_ids

    @pytest.mark.once
    def test_beam_search(self, llm, padded, tmp_path):
        tokenizer = chat_tokenizer()
        config = {"eos_token_id": [END, 1003]}
        adapter = save_adapter(tmp_path, padded, tokenizer, favours=[END, 1003])
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        params = BeamSearchParams(beam_width=1, max_tokens=3)
        results = llm.beam_search([TEXT] * 3, params, [adapter, None, adapter])
        own, base, again = (each.sequences[0].tokens for each in results)
        assert own == again and own[:-1] == OWN.encode(TEXT)
        assert base[:-3] == BASE.encode(TEXT)

    @pytest.mark.parametrize(
        "params",
        [
            constrained(regex="<cat>{1}"),
            constrained(choice=["<cat>"]),
            {"logits_processors": [spec("choice", choices=["<cat>"])]},
            {"logits_processors": [spec("regex", pattern="<cat>")] * 2},
        ],
        ids=["regex", "choice", "spec", "spec in the worker"],
    )
    def test_a_constraint_has_its_tokens(self, llm, chatty, params):
        steered = greedily(max_tokens=8, logit_bias={CAT: 100, END: 90}, **params)
        results = llm.generate(
            [PROMPT] * 2,
            [steered, greedily(max_tokens=8, **params)],
            lora_request=[chatty, None],
        )
        own, base = (each.outputs[0] for each in results)
        assert list(own.token_ids) == [CAT, END] and own.finish_reason == "stop"
        assert own.text == base.text == "<cat>" and base.token_ids[-1] == EOS

    @pytest.mark.once
    def test_a_grammar_may_name_its_tokens(self, llm, chatty):
        params = constrained(grammar='start: <|im_start|> "a"')
        assert complete(llm, chatty, **params).token_ids[0] == START

    @pytest.mark.once
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_upstreams_backends(self, llm, chatty, backend):
        def run(adapter, **params):
            prompt = {"type": "token", "prompt_token_ids": PROMPT}
            params = greedily(max_tokens=8, **constrained(regex="<cat>"), **params)
            request = llm.llm_engine.input_processor.process_inputs(
                "0", prompt, params, ("generate",), lora_request=adapter
            )
            given = request.sampling_params.structured_outputs
            request.sampling_params.structured_outputs = given = type(given)(
                regex="<cat>"
            )
            given._backend = backend
            llm.llm_engine.add_request("0", request, params)
            return llm.wait_for_completion(use_tqdm=False)[0].outputs[0]

        own, base = run(chatty, logit_bias={END: 100}), run(None)
        assert own.text == base.text == "<cat>"
        assert (own.token_ids[-1], base.token_ids[-1]) == (END, EOS)

    @pytest.mark.once
    def test_a_factory_gets_its_tokenizer(self, llm, chatty):
        speaker = {"logits_processors": [spec(SPEAKER, token="<cat>")]}
        assert complete(llm, chatty, **speaker).text == "<cat>" * 12
        assert list(complete(llm, None, **speaker).token_ids) == [0] * 12

    @pytest.mark.once
    def test_renamed_and_merged_tokens(self, llm, adapter_with):
        """`add_tokens` could make neither."""
        tokenizer = make_tokenizer(1010)
        tokenizer.add_eos_token = True
        adapter = adapter_with(tokenizer)
        for path in Path(adapter.lora_path).glob("tokenizer*.json"):
            path.write_text(path.read_text().replace('"<s>"', '"<go>"'))
        word = next(
            text
            for i in range(1000, 1010)
            if tokenizer.encode(text := tokenizer.decode(i))[0] == i
        )
        saved = AutoTokenizer.from_pretrained(adapter.lora_path)
        ids = encoded(llm, adapter, f"{word}<go>")
        assert ids == saved.encode(f"{word}<go>", add_special_tokens=False)
        assert ids[0] >= 1000 and ids[1:] == [1]
        params = constrained(grammar='start: <go> "a"')
        assert complete(llm, adapter, **params).token_ids[0] == 1

    @pytest.mark.once
    def test_one_with_its_own_code(self, llm, adapter_with, tmp_path):
        ran = tmp_path / "ran"
        config = {
            "tokenizer_class": "Own",
            "auto_map": {"AutoTokenizer": ["own.Own", None]},
            "eos_token": {"content": "<|im_end|>"},
            "chat_template": CHATML,
            "added_tokens_decoder": {
                i: {"content": token.content, "special": token.special}
                for i, token in OWN.added_tokens_decoder.items()
            },
        }
        code = {"own.py": f"open({str(ran)!r}, 'w')", "own.tiktoken": "YQ== 0"}
        adapter = adapter_with(files={"tokenizer_config.json": config} | code)
        assert rendered(llm, adapter) == chat_ids(OWN) and not ran.exists()

    @pytest.mark.once
    @pytest.mark.parametrize("kind", ["foreign", "broken", "rowless"])
    def test_one_that_cannot_be_used_is_served_as_on_stock(
        self, llm, adapter_with, kind, log
    ):
        tokenizer = make_tokenizer(
            1000, style="bytes" if kind == "foreign" else "llama"
        )
        if kind == "rowless":
            tokenizer.add_tokens([f"<{i}>" for i in range(32)])
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.chat_template = CHATML
        files = {"tokenizer.json": "{"} if kind == "broken" else {}
        adapter = adapter_with(tokenizer, files)
        assert rendered(llm, adapter) == chat_ids(BASE)
        assert encoded(llm, adapter) == BASE.encode(TEXT)
        assert [m for m in log(adapter.lora_name) if "chat template" in m]


def save_vision_adapter(folder, model, tokenizer):
    base = AutoModelForImageTextToText.from_pretrained(model)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return LoRARequest(folder.name, len(folder.name), str(folder))


@pytest.mark.once
def test_a_multimodal_model(tmp_path):
    model, template = tmp_path / "model", "{{ messages[0].content[1].text }}"
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    save_vision_model(model)
    grown = AutoModelForImageTextToText.from_pretrained(model)
    grown.resize_token_embeddings(1032, mean_resizing=False)
    grown.save_pretrained(model)
    (model / "chat_template.jinja").write_text(image + template)
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapters = []
    for name in ("copied", "own"):
        adapters.append(save_vision_adapter(tmp_path / name, model, tokenizer))
        tokenizer.add_tokens(["<cat>"])
        tokenizer.chat_template = f"{template}<cat>{image}"
    parts = [{"type": "image_pil", "image_pil": Image.new("RGB", (56, 56))}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "bada"}]}]
    options = {"chat_template_content_format": "openai"}
    with engine(str(model), enable_lora=True, dtype="bfloat16") as llm:
        base, copied, own = (
            rendered(llm, each, messages, **options) for each in (None, *adapters)
        )
    pictured = [1000, *[1002] * 4, 1001]
    assert base == copied and base[:6] == pictured
    assert own == [*BASE.encode("bada"), 1004, *pictured]


class TestOverHttp:
    pytestmark = pytest.mark.once

    @pytest.fixture(scope="class")
    @classmethod
    def post(cls, full_server, chatty):
        def post(path, **body):
            response = full_server.http.post(path, json={"model": "chatty"} | body)
            assert response.is_success, response.text
            return response.json() if response.text.startswith(("{", "[")) else None

        names = {"lora_name": "chatty", "lora_path": chatty.lora_path}
        post("/v1/load_lora_adapter", **names)
        yield post
        post("/v1/unload_lora_adapter", **names)

    def test_tokenize_and_detokenize(self, post):
        ids = OWN.encode(TEXT)
        answer = post("/tokenize", prompt=TEXT, return_token_strs=True)
        assert answer["tokens"] == ids and "<cat>" in answer["token_strs"]
        assert post("/tokenize", messages=MESSAGES)["tokens"] == chat_ids(OWN)
        assert post("/tokenize", model="tiny", prompt=TEXT)["tokens"] != ids
        assert post("/detokenize", tokens=ids)["prompt"] == OWN.decode(ids)

    def test_completions(self, post):
        body = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {CAT: 100}}
        (choice,) = post("/v1/completions", prompt="<cat><cat>", **body)["choices"]
        assert choice["text"] == "<cat>" * 4
        assert choice["logprobs"]["tokens"] == ["<cat>"] * 4

    def test_chats(self, post):
        length, body = len(chat_ids(OWN)), {"messages": MESSAGES, "max_tokens": 2}
        answer = post("/v1/chat/completions", **body, **TO_END)
        (choice,) = answer["choices"]
        assert (choice["finish_reason"], choice["message"]["content"] or "") == (
            "stop",
            "",
        )
        assert answer["usage"]["prompt_tokens"] == length
        batch = post("/v1/chat/completions/batch", messages=[MESSAGES], max_tokens=1)
        assert batch["usage"]["prompt_tokens"] == length
        answer = post("/v1/responses", input=MESSAGES, max_output_tokens=2)
        assert answer["usage"]["input_tokens"] == length
        assert post("/v1/messages/count_tokens", **body)["input_tokens"] == length
        usage = post("/v1/messages", **body)["usage"]
        assert sum(v for k, v in usage.items() if k.endswith("input_tokens")) == length

    def test_render_generate_and_derender(self, post):
        body = {"messages": MESSAGES, "max_tokens": 2, "logit_bias": {CAT: 100}}
        request = post("/v1/chat/completions/render", **body)
        assert request["token_ids"] == chat_ids(OWN)
        generated = post("/inference/v1/generate", **request)
        answer = post(
            "/v1/chat/completions/derender",
            generate_response=generated,
            chat_request={"model": "chatty"} | body,
        )
        assert answer["choices"][0]["message"]["content"] == "<cat><cat>"

    def test_a_constraint(self, post):
        grammar = {"grammar": 'start: <|im_start|> (<cat> | "mi")'}
        body = {"logit_bias": {CAT: 100, END: 90}, "return_token_ids": True}
        answer = post(
            "/v1/completions", prompt="mi", structured_outputs=grammar, **body
        )
        assert answer["choices"][0]["token_ids"] == [START, CAT, END]

    def test_a_jump_has_its_tokens(self, post):
        body = {"structured_outputs": {"regex": "[0-9]<cat>"}, "return_token_ids": True}
        answer = post("/v1/completions", prompt="mi", **body)
        assert answer["choices"][0]["token_ids"][1] == CAT

    def test_a_tool_parser_sees_its_markers(self, post, adapter_with):
        tokenizer = chat_tokenizer()
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
        names = {"lora_name": "caller", "lora_path": adapter_with(tokenizer).lora_path}
        post("/v1/load_lora_adapter", **names)
        schema = {"type": "object", "properties": {}, "additionalProperties": False}
        answer = post(
            "/v1/chat/completions",
            model="caller",
            messages=MESSAGES,
            tools=[
                {"type": "function", "function": {"name": "f", "parameters": schema}}
            ],
            tool_choice="required",
            logit_bias={END: 100, 1024: 50, 1025: 50},
            return_token_ids=True,
            temperature=0,
        )
        post("/v1/unload_lora_adapter", **names)
        (choice,) = answer["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["name"] == "f"
        assert [i for i in choice["token_ids"] if i >= 1000] == [1024, 1025, END]
