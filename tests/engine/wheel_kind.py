"""Which wheel is under test. It does not import vLLM, which reads variables then."""

from importlib import metadata

ON_GPU = not metadata.version("vllm").endswith(".cpu")
"""Whether it is the CUDA wheel, whose engines run on a real GPU."""
