# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The script that starts the trial process, without PyTorch.

Importing that takes longer than a check may, and half a gigabyte.
"""

import importlib
import os
import pickle
import sys


def main() -> None:
    """Import the engine's copy of `vllm`, and serve orders until the engine ends."""
    vllm_folder, search_path = pickle.load(sys.stdin.buffer)
    os.environ["VLLM_TRIAL_PROCESS"] = "1"  # Read by vllm/__init__.py.
    # The grammar libraries import torch if they can, and work without it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.path.insert(0, vllm_folder)
    importlib.import_module("vllm")
    sys.path[:] = search_path
    from vllm.constraints.trials.children import take_orders

    take_orders(int(sys.argv[1]), int(sys.argv[2]), *pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
