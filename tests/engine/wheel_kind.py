"""Which wheel is under test. It does not import vLLM, which reads variables then."""

import os
from importlib import metadata

ON_GPU = not metadata.version("vllm").endswith(".cpu") and os.getenv("DEVICE") != "cpu"
"""Whether it is the CUDA wheel, whose engines run on a real GPU.

`make prove` tries that wheel on the CPU, to show what the CPU patch is needed for.
"""
