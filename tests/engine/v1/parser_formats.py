"""What a model writes for each of upstream's parsers: one call, or one thought."""

import json
import re

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

NAME, ARGUMENTS = "weather", {"city": "Old Town"}
THOUGHT, ANSWER = "Let me see", "It is sunny"

_ARGS = json.dumps(ARGUMENTS)
_CALL = json.dumps({"name": NAME, "arguments": ARGUMENTS})
_PYTHON = 'weather(city="Old Town")'
_FUNCTION = (
    "\n<function=weather>\n<parameter=city>\nOld Town\n</parameter>\n</function>\n"
)
_PAIR = "<arg_key>city</arg_key><arg_value>Old Town</arg_value>"
_THINK = f"<think>{THOUGHT}</think>{ANSWER}"
_M3 = "]<]minimax[>["


def _invoke(space="", more=""):
    parameter = f'<{space}parameter name="city"{more}>Old Town</{space}parameter>'
    return f'\n<{space}invoke name="weather">\n{parameter}\n</{space}invoke>\n'


def _within(tag, text):
    return f"<{tag}>{text}</{tag}>"


def _dsml(tag, space="｜DSML｜"):
    return _within(space + tag, _invoke(space, ' string="true"'))


def _deepseek(call):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return f"<｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"


def _plamo(tag, text):
    return f"<|plamo:begin_{tag}:plamo|>{text}<|plamo:end_{tag}:plamo|>"


def _kimi(tag, text, attributes=""):
    return f"<|open|>{tag}{attributes}<|sep|>{text}<|close|>{tag}<|sep|>"


def _by_name(formats):
    return {name: text for names, text in formats.items() for name in names.split()}


CALLS = _by_name(
    {
        "apertus": f'<|tools_prefix|>[{{"weather": {_ARGS}}}]<|tools_suffix|>',
        "beam hf": f"<use>weather {_ARGS}</use>",
        "cohere_command3 cohere_command4": (
            '<|START_THINKING|><|END_THINKING|><|START_ACTION|>[{"tool_call_id": "0", '
            f'"tool_name": "weather", "parameters": {_ARGS}}}]<|END_ACTION|>'
        ),
        "deepseek_v3": _deepseek(
            f"function<｜tool▁sep｜>weather\n```json\n{_ARGS}\n```"
        ),
        "deepseek_v31": _deepseek(f"weather<｜tool▁sep｜>{_ARGS}"),
        "deepseek_v32": _dsml("function_calls"),
        "deepseek_v4": _dsml("tool_calls"),
        "deepseek_v41": _dsml("calls", "｜DSML｜ "),
        "dots": _within("dots_function_call", _invoke()),
        "ergo": f"<ctrl3>{_CALL}<ctrl4>",
        "ernie45 granite4 hermes qwen3_json ripple": _within(
            "tool_call", f"\n{_CALL}\n"
        ),
        "functiongemma": (
            "<start_function_call>call:weather{city:<escape>Old Town<escape>}"
            "<end_function_call>"
        ),
        "gemma4": '<|tool_call>call:weather{city:<|"|>Old Town<|"|>}<tool_call|>',
        "gigachat3": f"<|function_call|>{_CALL}",
        "glm45 glm47 ling3 poolside_v1": _within("tool_call", f"weather\n{_PAIR}"),
        "granite": f"<|tool_call|>[{_CALL}]",
        "granite-20b-fc": f"<function_call> {_CALL}",
        "granite_toolcall_parser qwen3_coder qwen3_xml qwen4 step3p5 step5": _within(
            "tool_call", _FUNCTION
        ),
        "hunyuan_a13b jamba": _within("tool_calls", f"[{_CALL}]"),
        "hy_v3": _within(
            "tool_calls", _within("tool_call", f"weather<tool_sep>{_PAIR}")
        ),
        "hy_v4": _within("tool_calls", _within("tool_call", f"weather{_PAIR}")),
        "inkling": (
            "<|message_model|><|content_invoke_tool_json|>"
            f'{{"name": "weather", "args": {_ARGS}}}<|end_message|>'
        ),
        "internlm": f"<|action_start|><|plugin|>{_CALL}<|action_end|>",
        "k2_horizon": _within(
            "ifm|tool_calls",
            _within("ifm|tool_call", "weather" + _PAIR.replace("arg_", "ifm|arg_")),
        ),
        "kimi_k2": (
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
            f"<|tool_call_argument_begin|>{_ARGS}<|tool_call_end|>"
            "<|tool_calls_section_end|>"
        ),
        "kimi_k3": _kimi(
            "tools",
            _kimi(
                "call",
                _kimi("argument", "Old Town", ' key="city" type="string"'),
                ' tool="weather" index="1"',
            ),
        ),
        "lfm2": f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
        "llama3_json llama4_json": _CALL.replace("arguments", "parameters"),
        "llama4_pythonic pythonic": f"[{_PYTHON}]",
        "longcat": _within("longcat_tool_call", _CALL),
        "mimo": _within("tool_call", _FUNCTION.replace("\n", "")),
        "minicpm5": (
            '<function name="weather"><param name="city">Old Town</param></function>'
        ),
        "minimax_m2": _within("minimax:tool_call", _invoke()),
        "minimax_m3": (
            f'{_M3}<tool_call>{_M3}<invoke name="weather">{_M3}<city>Old Town'
            f"{_M3}</city>{_M3}</invoke>{_M3}</tool_call>"
        ),
        "mistral": f"[TOOL_CALLS][{_CALL}]",
        "muse muse_glimmer musespark": (
            f" to=weather<|message|>{_within('atem:function_calls', _invoke('atem:'))}"
        ),
        "olmo3": _within("function_calls", _PYTHON),
        "openai": f"<|channel|>commentary to=functions.weather<|message|>{_ARGS}",
        "phi4_mini_json": f"functools[{_CALL}]",
        "plamo3": _plamo(
            "tool_requests",
            _plamo(
                "tool_request",
                _plamo("tool_name", NAME)
                + _plamo(
                    "tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{_ARGS}"
                ),
            ),
        ),
        "seed_oss": _within("seed:tool_call", _FUNCTION),
        "step3": (
            "<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>"
            f"{_invoke('steptml:')}<｜tool_call_end｜><｜tool_calls_end｜>"
        ),
        "xlam": f"[{_CALL}]",
        "zaya zaya_xml": _within("zyphra_tool_call", _FUNCTION),
    }
)
THOUGHTS = _by_name(
    {
        "beam deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 "
        "granite_thinking_parser hf holo2 hy_v3 hy_v4 kimi_k2 ling3 mimo minicpmv "
        "minimax_m2 nemotron_v3 olmo3 poolside_v1 qwen3 qwen4 "
        "ripple step3p5 step5 zaya": _THINK,
        "cohere_command3": (
            f"<|START_THINKING|>{THOUGHT}<|END_THINKING|>"
            f"<|START_RESPONSE|>{ANSWER}<|END_RESPONSE|>"
        ),
        "cohere_command4": (
            f"<|START_THINKING|>{THOUGHT}<|END_THINKING|>"
            f"<|START_TEXT|>{ANSWER}<|END_TEXT|>"
        ),
        "ergo": f"{THOUGHT}<ctrl2>{ANSWER}",
        "gemma4": f"<|channel>thought\n{THOUGHT}<channel|>{ANSWER}",
        "granite": f"Here is my thought process:{THOUGHT}Here is my response:{ANSWER}",
        "hunyuan_a13b": f"<think>\n{THOUGHT}\n</think>\n<answer>\n{ANSWER}",
        "inkling": (
            f"<|message_model|><|content_thinking|>{THOUGHT}<|end_message|>"
            f"<|message_model|><|content_text|>{ANSWER}<|end_message|>"
        ),
        "k2_horizon": _THINK.replace("think", "ifm|think"),
        "kimi_k3": _kimi("think", THOUGHT) + _kimi("response", ANSWER),
        "minimax_m3": _THINK.replace("think", "mm:think"),
        "mistral": f"[THINK]{THOUGHT}[/THINK]{ANSWER}",
        "muse muse_glimmer musespark": (
            f" to=self<|message|>{THOUGHT}<|eom|>"
            f"<|start|>assistant to=user<|message|>{ANSWER}"
        ),
        "openai_gptoss": (
            f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
            f"<|start|>assistant<|channel|>final<|message|>{ANSWER}"
        ),
        "plamo3": _plamo("think", THOUGHT) + ANSWER,
        "seed_oss": _THINK.replace("think", "seed:think"),
        "minimax_m2_append_think step3": _THINK.removeprefix("<think>"),
    }
)

_RESPONSE_TEMPLATE = {
    "start_anchor": "Reply",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": "<eos>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<use>(?P<name>\w+) ",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
    },
}
_MARKER = r'<\|"\|>|</?[^\s<>="\[\]]+>|\[/?[A-Z_]+\]'
_PIECE = r' ?[A-Za-z]+| ?\{"|":|",| "|"\}|```|[\s\S]'
# Parsers look these up when they start. The EOS has the id that Harmony knows.
_ALWAYS = ["<unk>", "Reply", "<assistant>", "[TOOL_CALLS]", "Ġ</", "</", "think", ">"]
_EOS = {"<eos>": 200002}
# Hunyuan's reasoning parser knows its markers by these ids.
_HUNYUAN = {"<th": 14023, "ink": 771, ">\n": 397, "\n": 198, "</": 524}
_HUNYUAN |= {"think": 27963, "<": 27, "answer": 9399, ">": 29}


def tokenized(text):
    """A tokenizer with a token for each marker and word, and the text's ids."""
    if text in (CALLS["openai"], THOUGHTS["openai_gptoss"]):
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        ids = get_encoding().encode(text, allowed_special="all")
        return _tokenizer({get_encoding().decode([i]): i for i in ids}, _PIECE), ids
    if text == THOUGHTS["hunyuan_a13b"]:
        known, piece = _HUNYUAN, f"<th|>\\n|</|{_PIECE}"
    else:
        known, piece = {}, f"{_MARKER}|{_PIECE}"
    pieces = re.findall(piece, text)
    vocab = {each: 1000 + i for i, each in enumerate(dict.fromkeys(pieces))} | known
    return _tokenizer(vocab, piece), [vocab[each] for each in pieces]


def _tokenizer(vocab, piece):
    vocab = {each: i for i, each in enumerate(_ALWAYS)} | _EOS | vocab
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(piece), "isolated")
    tokenizer.decoder = decoders.Fuse()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapped.response_template = _RESPONSE_TEMPLATE
    return wrapped
