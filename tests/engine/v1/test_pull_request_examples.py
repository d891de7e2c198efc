"""Runs the example in each for-upstream/*/pull-request.md of this release.

The working folder has tiny models under the names of the real ones, with their
vocabulary sizes. A `vllm serve` command is run up to the engine's configuration.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

import vllm
from checkpoints import make_tokenizer, save_checkpoint
from engines import RELEASE, engine
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

PATCHES = Path(__file__).parents[3] / "patches"


def pages():
    """Each patch's text: the release's own, or the shared one if it goes upstream."""
    for patch in sorted((PATCHES / RELEASE).glob("*.patch")):
        roots = [patch.parent]
        if "\nUpstream-Status: Inappropriate" not in patch.read_text():
            roots.append(PATCHES)
        found = [r / "for-upstream" / patch.stem / "pull-request.md" for r in roots]
        yield from [page for page in found if page.exists()][:1]


EXAMPLES = {
    page.parent.name: re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)
    for page in pages()
    for text in [page.read_text().partition("## How to try it")[2]]
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each model's rows and tokens.
MODELS = {
    SMOL: (49152, 49152),
    "EleutherAI/pythia-70m": (50304, 50277),
    "Qwen/Qwen2.5-7B-Instruct": (1280, 1100),
    "Qwen/Qwen2.5-0.5B-Instruct": (1152, 1100),
}
SERVED = r"\n(length|stop) None\n"
# What each text promises, as a pattern for the output, the exception and the log.
AFTER = {
    "adapter-errors": f"^error .*/no/such/folder.*{SERVED}",
    "adapter-rows": "^'<cat>'$",
    "adapter-tokenizer": "^'HI!'$",
    "adapter-tokens": "^'<cat>'$",
    "broken-checkpoints": "^Raised .*The checkpoint has no lm_head.weight",
    "checkpoint-rows": "^Raised .*\n.*has only 49152 rows.*'<cat>'",
    "checkpoint-vocab-size": "(?s)^49152$.*Vocabulary sizes differ",
    "decode-unknown-ids": r"^\[''\]$",
    "draft-padding": "They differ only in padding, so the draft gets the target's size",
    "embedding-lora-batch": "^True$",
    "exact-backend": r"^\[[12], [12]\]$",
    "guidance-rowless-tokens": "^'yes'$",
    "in-process-eos": r"^\[3\]$",
    "jump-forward": "name='vllm:jump_forward_tokens'.*? value=[1-9]",
    "jumped-positions": r'"jumped_positions":\[1,2,',
    "llm-abort-on-error": r"^\['Two'\]$",
    "logits-constraints": r"^\{'[35]'(, '[35]')?\}$",
    "logits-specs-http": '"text":"GGG"',  # The shared server's token 74.
    "output-errors": f"^error Cannot build the output: KeyError.*{SERVED}",
    "removed-guided-fields": '"text":" ?(blue|green)"',
    "request-budget": "16,777,216 sequences.*65,536",
    "request-errors": f"^error .*A fault for one request.*{SERVED}",
    "sampler-limits": "^Raised VLLMValidationError: logit_bias has 1025 entries",
    "samplers": '"text":"(?![^"]*GGG)[^"]*G',  # The shared server's token 74.
    "stale-weight-files": "Ignoring copy/model_old.safetensors",
    "tool-calls": r'"arguments":"\{[^}]*color[^}]*(blue|green)',
    "transport-errors": "^error .*seed",
    "vocab-command": "(?s)50304.*50277.*50277-50303",
    "vocab-limit": r"(?s)^0$.*auto masks 128 of 49280 ids",
    "vocab-limit-modes": r"^\[49150, 49151\]$",
    "vocab-updates": "^27\n26$",
}


def save_stand_in(folder, rows, tokens):
    save_checkpoint(folder, rows, rows, 1100, tied=True, max_position_embeddings=2048)
    spec = json.loads(make_tokenizer(1100, style="bytes").backend_tokenizer.to_str())
    spec["model"]["vocab"] |= {f"word{i}": i for i in range(1100, tokens)}
    grown = Tokenizer.from_str(json.dumps(spec))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=grown, eos_token="</s>")
    tokenizer.save_pretrained(folder)


class Engines(contextlib.ExitStack):
    """Stands for `LLM`. One engine runs at a time, and equal calls share it."""

    call = None

    def start(self, model, **options):
        if self.call != (model, options):
            self.stop()
            # Some examples are about the core's own process, which takes long to start.
            apart = (model, options) == (SMOL, {})
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", str(int(apart)))
                self.llm = self.enter_context(engine(model, **options))
            self.call = (model, options)
        return self.llm

    def stop(self):
        self.call = self.llm = None
        self.close()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("examples")), Engines() as engines:
        for name, sizes in MODELS.items():
            save_stand_in(name, *sizes)
        yield engines


def run_python(code, engines, monkeypatch):
    monkeypatch.setattr(vllm, "LLM", engines.start)
    alarm = signal.getsignal(signal.SIGALRM)
    try:
        exec(code, {})
    finally:
        signal.signal(signal.SIGALRM, alarm)


def run_shell(code):
    if not code.startswith("vllm serve"):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        subprocess.run(
            ["bash", "-ec", code], env=os.environ | {"PATH": path}, check=True
        )
        return
    words = shlex.split(code.replace("\\\n", "").partition(";")[0])
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(words[2:])
    args.model = args.model_tag
    AsyncEngineArgs.from_cli_args(args).create_engine_config()


def case(name):
    speculates = "--speculative-config" in str(EXAMPLES[name])
    return pytest.param(
        name, marks=pytest.mark.gpu_runner if speculates else pytest.mark.once
    )


def engine_call(name):
    return re.findall(r"LLM\(.*?\)", str(EXAMPLES[name]))


@pytest.mark.parametrize("name", [case(n) for n in sorted(EXAMPLES, key=engine_call)])
def test_it_does_what_the_text_says(name, engines, request, monkeypatch, capfd, log):
    assert EXAMPLES[name], "Its `How to try it` has no example."
    promised = AFTER.get(name, "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for language, code in EXAMPLES[name]:
        if "localhost:8000" in code:
            needs_flags = name in ("jumped-positions", "tool-calls")
            kind = "full_server" if needs_flags else "server"
            address = request.getfixturevalue(kind).http.base_url.netloc.decode()
            code = code.replace("localhost:8000", address)
        try:
            if language == "python":
                run_python(code, engines, monkeypatch)
            else:
                run_shell(code)
        except Exception as error:
            if not promised.startswith("^Raised"):
                raise
            print(f"Raised {type(error).__name__}: {error}")
    shown = "\n".join([capfd.readouterr().out, *log("")])
    assert re.search(promised, shown, re.MULTILINE), shown
