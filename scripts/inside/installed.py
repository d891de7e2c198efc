"""What the vLLM of this environment is."""

from importlib.util import find_spec

import vllm

STOCK = "+patched" not in vllm.__version__
"""Whether it is upstream's wheel, or the stock CPU build."""
V1 = find_spec("vllm.v1") is not None
"""Whether it has the V1 engine, whose options differ from V0's."""
