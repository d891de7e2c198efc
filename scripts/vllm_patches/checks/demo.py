"""`make demo`: the stock CPU build beside the patched one, on small real models."""

import json
import tempfile
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Any

from ..host.errors import Failure, say
from ..series.pin import Release
from .engine_env import install, run_script


def demo(release: Release) -> None:
    """Print both sides' results. Raises `Failure` unless only stock shows faults."""
    pythons = [install(release, stock=True), install(release)]

    def on_both(script: str) -> list[Any]:
        say(f"Running {script} on stock vLLM, then on the patched one")
        return [run_script(python, script) for python in pythons]

    numbers = count(1)

    def heading(title: str) -> None:
        print(f"\n{next(numbers)}. {title}")

    clients = on_both("demo_client.py") if release.engine == "v1" else []
    stock, patched = on_both("demo_vocab.py")
    last = on_both("demo_hang.py" if release.engine == "v0" else "demo_jumps.py")
    adapters = _ask_adapter(pythons) if release.engine == "v1" else []
    say("Starting the patched server")
    served = run_script(pythons[1], "demo_server.py", release.server)

    print(f"\nvLLM {stock['version']} (the stock CPU build) and {patched['version']}")
    if clients:
        heading("An unchanged openai client, and a pydantic model with a set[str]")
        print(f"   {'parse':8} {clients[0]['question']}")
        _contrast(*(side["result"] for side in clients))
        heading("The same model as a named tool, without strict")
        _contrast(*(side["call"] for side in clients))
        heading("An adapter from TRL's SFTTrainer, which added chat tokens")
        _show_adapter(*adapters)
        print()
    print("{model} has {rows:,} rows and {tokens:,} tokens.".format_map(stock))
    heading(f"With vocab_size edited to {stock['tokens']} in config.json")
    _contrast(stock["edited"], patched["edited"])
    heading("With dummy weights, at temperature 1")
    _contrast(stock["dummy"], patched["dummy"])
    heading(f"Patched, over HTTP, on {served['model']}")
    for answer in served["answers"]:
        _show(answer)
    if release.engine == "v0":
        heading("With best_of=5 and max_num_seqs=4")
        return _contrast(*last)

    heading("With a reasoning parser and a thinking budget")
    _show(reasoned := served["reasoned"][0])
    if not reasoned["reasoning"]:
        raise Failure("A constraint left no room for reasoning. Run `make test`.")
    heading(f"Without and with jump_forward: {last[0]['sentence']}")
    for name, side in zip(("stock", "patched"), last, strict=True):
        print(f"   {name:8} {side['steps']} steps, {side['seconds']:.2f} s")
        print(indent(side["text"], " " * 12))
    if last[1]["steps"] >= last[0]["steps"]:
        raise Failure("Jump-forward has saved no step. Run `make test`.")


def _ask_adapter(pythons: list[Path]) -> list[Any]:
    """The reports of its training, of stock and of the patched wheel."""
    with tempfile.TemporaryDirectory() as folder:
        say("Training an adapter with TRL, and asking it on both")
        trained = run_script(pythons[1], "demo_training.py", folder, "16")
        ask = "demo_adapter.py", folder, json.dumps(trained["question"])
        return [trained, *(run_script(python, *ask) for python in pythons)]


def _show_adapter(trained: dict[str, Any], *sides: dict[str, str]) -> None:
    print(f"   {'chat':8} {trained['question'][0]['content']}")
    print(f"   {'peft':8} {trained['answer']!r}")
    stock, patched = (
        (
            side.get("answer") != trained["answer"],
            side.get("refusal") or repr(side["answer"]),
        )
        for side in sides
    )
    _contrast(stock, patched)


def _contrast(stock: tuple[bool, str], patched: tuple[bool, str]) -> None:
    """Each side is whether it shows the fault, and what happened."""
    print(f"   stock    {stock[1]}\n   patched  {patched[1]}")
    if not stock[0]:
        raise Failure("The stock CPU build lacks a fault. A patch may be obsolete.")
    if patched[0]:
        raise Failure("The patched wheel shows a fault. Run `make test`.")


def _show(answer: dict[str, Any]) -> None:
    print(f"   {answer['name']:12} {answer['question']}")
    if answer["reasoning"]:
        print(f"   {'reasoning':12} {answer['reasoning']!r}")
    verdict = "accepts" if answer["valid"] else "REJECTS"
    print(f"   {'':12} {answer['text']}  ({answer['checker']} {verdict} it)")
    if not answer["valid"]:
        raise Failure("An answer breaks its constraint. Run `make test`.")
