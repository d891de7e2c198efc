"""Requests with tools, and a tokenizer that has the markers of a call."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

MARKERS = ("<tool_call>", "</tool_call>")
_WITHOUT_TOOLS = "{% for message in messages %}{{ message.content }}{% endfor %}"


def tokenizer_with_markers(model: str, folder: Path) -> str:
    """The folder, with the model's tokenizer in which two rare tokens are `MARKERS`.

    Models that call tools have such tokens. Its chat template leaves the tools out of
    the prompt, so that the prompt's length does not hide the grammar's cost.
    """
    own = AutoTokenizer.from_pretrained(model)
    data = json.loads(own.backend_tokenizer.to_str())
    vocabulary = data["model"]["vocab"]
    for token, marker in zip(data["added_tokens"][3:5], MARKERS, strict=True):
        if token["content"] in vocabulary:
            vocabulary[marker] = vocabulary.pop(token["content"])
        token.update(content=marker, special=False, normalized=False)
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(data)),
        eos_token=own.eos_token,
        chat_template=_WITHOUT_TOOLS,
    ).save_pretrained(folder)
    AutoConfig.from_pretrained(model).save_pretrained(folder)  # vLLM looks for it.
    return str(folder)


class ToolRequest:
    """A chat request, as the server's tool parser has adjusted it."""

    def __init__(self, parser: str, tokenizer: Any, **fields: Any) -> None:
        self._kind = ParserManager.get_parser(parser, enable_auto_tools=True)
        self._tokenizer = tokenizer
        self._body = ChatCompletionRequest(messages=[], **fields)
        self._body = self._new_parser().adjust_request(self._body)

    def params(self, max_tokens: int) -> Any:
        """The `SamplingParams` that the server would give the engine."""
        return self._body.to_sampling_params(max_tokens, {})

    def arguments(self, text: str, ids: list[int]) -> list[str]:
        """What the parser returns as the arguments of each call in the output."""
        _, _, calls = self._new_parser().parse(text, self._body, True, ids)
        return [call.arguments for call in calls or ()]

    def _new_parser(self) -> Any:
        options = {"enable_thinking": False}
        return self._kind(
            self._tokenizer, self._body.tools, chat_template_kwargs=options
        )
