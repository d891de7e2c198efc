"""Seconds to the first token for each new schema, on our server and on stock's.

Its arguments are the Python of the stock CPU build, and a JSON file of the schemas.
"""

import json
import sys
from pathlib import Path

from bench_budget import Server, first_tokens
from bench_inputs import SCHEMA

WARM_UP = [SCHEMA, {"type": "integer", "multipleOf": 7}]
"""One for each of stock's backends, which it starts on first use."""


def main() -> None:
    ours, stock = (Server(python, "uni") for python in (sys.executable, sys.argv[2]))
    first_tokens(ours, stock, WARM_UP)
    pairs = first_tokens(ours, stock, json.loads(Path(sys.argv[3]).read_text()))
    for side in (ours, stock):
        side.stop()
    Path(sys.argv[1]).write_text(json.dumps(pairs))


if __name__ == "__main__":
    main()
