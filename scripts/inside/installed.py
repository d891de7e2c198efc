"""What the vLLM of this environment is."""

from importlib.util import find_spec

import vllm

STOCK = "+stock" in vllm.__version__
"""Whether it is the stock CPU build: upstream's release plus the CPU patch alone."""
V1 = find_spec("vllm.v1") is not None
"""Whether it has the V1 engine, whose options differ from V0's."""
