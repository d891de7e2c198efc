"""`make demo`: stock and patched side by side on a small real model."""

from . import engine
from .errors import Failure, say
from .pin import Release


def demo(release: Release) -> None:
    sides = {}
    for name in ("stock", "patched"):
        python = engine.install(release, stock=name == "stock")
        say(f"Running {name} vLLM")
        sides[name] = engine.run_script(python, "demo_vocab.py")
    stock, patched = sides.values()
    say("Starting the patched server")
    served = engine.run_script(python, "demo_server.py")

    print(f"\nvLLM {stock['version']} and {patched['version']}")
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
        print(
            f"   {name:8} {side['padding']} padding ids in {side['sampled']:,} tokens"
        )

    print(f"\n3. Patched, over HTTP, on {served['model']}")
    for answer in served["answers"]:
        verdict = "accepts" if answer["valid"] else "REJECTS"
        print(f"   {answer['name']:12} {answer['question']}")
        print(f"   {'':12} {answer['text']}  ({answer['checker']} {verdict} it)")

    if not all(answer["valid"] for answer in served["answers"]):
        raise Failure("An answer breaks its constraint. Run `make test`.")
    if "assertion" not in stock or not stock["padding"]:
        raise Failure("Stock did not show both faults. A patch may be obsolete.")
    if not patched.get("text") or patched["padding"]:
        raise Failure("The patched wheel shows a fault. Run `make test`.")
