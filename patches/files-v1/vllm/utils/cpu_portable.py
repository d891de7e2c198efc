# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runtime facts about a CPU build made with `VLLM_CPU_PORTABLE=1`."""

import os
import platform
from importlib.util import find_spec

IS_PORTABLE_X86 = platform.machine() == "x86_64" and find_spec("vllm._C_AVX2") is None
"""On the CPU platform: `vllm._C` is the only kernel library, and holds AVX2 code.
The host may support AVX-512 or AMX, but kernels for them are absent."""

TRITON_INTERPRETED = os.getenv("TRITON_INTERPRET") == "1"
"""Triton kernels run in its interpreter, so the GPU model runner needs no GPU."""
