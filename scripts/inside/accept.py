"""Checks the features of this Python's vLLM on its own device, and prints a table.

It needs nothing but that vLLM: no make, no network, and no further package.
"""

import argparse
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="check only these rows or columns")
    words = " ".join(parser.parse_args().words).split()
    if sys.hexversion < 0x030A0000:
        sys.exit("error: Python 3.10 or newer is needed. Use the one that has vLLM.")
    sys.dont_write_bytecode = True
    here = Path(__file__).resolve().parent
    sys.path[:0] = [str(here), str(here.parent)]
    from acceptance import installation, scratch, table
    from vllm_patches.host.errors import Failure, reported

    with reported():
        rows, columns = table.select(words)
        installation.require_v1()
        with scratch.folder() as folder:
            # Only now, as PyTorch and transformers read the environment on import.
            try:
                from acceptance.run import run
            except ImportError as error:
                raise Failure(
                    f"A package that vLLM needs cannot be imported: {error}. "
                    "Install vLLM's dependencies."
                ) from None
            run(rows, columns, folder)


if __name__ == "__main__":
    main()
