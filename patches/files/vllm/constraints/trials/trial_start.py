# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The script that starts the trial process, without importing `vllm` itself.

That import takes longer than a check may, and half a gigabyte.
"""

import pickle
import sys
import types
from pathlib import Path


def main() -> None:
    """Empty packages stand in for the two whose `__init__` would import torch."""
    for name, depth in (("vllm", 2),):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(__file__).parents[depth])]
    # The libraries import torch if they can, and work without it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.path[:] = pickle.load(sys.stdin.buffer)
    from vllm.constraints.trials.children import take_orders

    take_orders(int(sys.argv[1]), int(sys.argv[2]), *pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
