"""`make demo`: the stock CPU build beside the patched one, on small real models."""

from typing import Any

from ..host.errors import Failure, say
from ..series.pin import Release
from . import engine_env


def demo(release: Release) -> None:
    """Print both sides' results. Raises `Failure` unless only stock shows faults."""
    sides = {}
    for name in ("stock", "patched"):
        python = engine_env.install(release, stock=name == "stock")
        say(f"Running {name} vLLM")
        sides[name] = engine_env.run_script(python, "demo_vocab.py")
        if release.engine == "v0":
            sides[name] |= engine_env.run_script(python, "demo_hang.py")
        else:
            sides[name]["jumps"] = engine_env.run_script(python, "demo_jumps.py")
    stock, patched = sides.values()
    say("Starting the patched server")
    served = engine_env.run_script(python, "demo_server.py", release.server)

    print(f"\nvLLM {stock['version']} (the stock CPU build) and {patched['version']}")
    print(
        f"{stock['model']} has {stock['rows']:,} rows and {stock['tokens']:,} tokens."
    )
    print(f"\n1. With vocab_size edited to {stock['tokens']} in config.json")
    for name, side in sides.items():
        if "text" in side:
            print(f"   {name:8} {side['prompt'] + side['text']!r}")
        else:
            print(f"   {name:8} AssertionError: {side['assertion']}")
    print("\n2. With dummy weights, at temperature 1")
    for name, side in sides.items():
        if "padding_error" in side:
            print(f"   {name:8} TypeError: {side['padding_error']}")
        else:
            padding, sampled = side["padding"], side["sampled"]
            print(f"   {name:8} {padding} padding ids in {sampled:,} tokens")

    print(f"\n3. Patched, over HTTP, on {served['model']}")
    for answer in served["answers"]:
        _show(answer)
    for answer in served["reasoned"]:
        print("\n4. With a reasoning parser and a thinking budget")
        _show(answer)

    if release.engine == "v0":
        print("\n4. With best_of=5 and max_num_seqs=4")
        for name, side in sides.items():
            print(f"   {name:8} {side['answer']}")
    else:
        _show_jumps(stock["jumps"], patched["jumps"])

    if not all(answer["valid"] for answer in served["answers"] + served["reasoned"]):
        raise Failure("An answer breaks its constraint. Run `make test`.")
    if not all(answer["reasoning"] for answer in served["reasoned"]):
        raise Failure("A constraint left no room for reasoning. Run `make test`.")
    if (
        "assertion" not in stock
        or stock.get("padding") == 0
        or not stock.get("hung", True)
    ):
        raise Failure("The stock CPU build lacks a fault. A patch may be obsolete.")
    if not patched.get("text") or patched.get("padding") != 0 or patched.get("hung"):
        raise Failure("The patched wheel shows a fault. Run `make test`.")


def _show_jumps(stock: dict[str, Any], patched: dict[str, Any]) -> None:
    """Raises `Failure` unless jumps have saved steps."""
    print(f"\n5. Without and with jump_forward: {stock['sentence']}")
    for name, side in (("stock", stock), ("patched", patched)):
        print(f"   {name:8} {side['steps']} steps, {side['seconds']:.2f} s")
        print(f"   {'':8} {side['text']}")
    if patched["steps"] >= stock["steps"]:
        raise Failure("Jump-forward has saved no step. Run `make test`.")


def _show(answer: dict[str, Any]) -> None:
    verdict = "accepts" if answer["valid"] else "REJECTS"
    print(f"   {answer['name']:12} {answer['question']}")
    if answer["reasoning"]:
        print(f"   {'reasoning':12} {answer['reasoning']!r}")
    print(f"   {'':12} {answer['text']}  ({answer['checker']} {verdict} it)")
