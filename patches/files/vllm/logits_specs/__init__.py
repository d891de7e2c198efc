# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Per-request logits processors as plain data.

```python
SamplingParams(logits_processors=[LogitsSpec("no_repeat_ngram", {"size": 3})])
```

A spec names a processor and gives its arguments. It travels to the worker, where
the `Registry` builds one processor for each sequence.
"""

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary

from .batched import Batch, BatchedProcessor
from .registry import ENTRY_POINT_GROUP, Registry
from .spec import LogitsSpec

__all__ = [
    "ENTRY_POINT_GROUP",
    "Batch",
    "BatchedProcessor",
    "LogitsSpec",
    "LogitsSpecError",
    "Registry",
    "Vocabulary",
]
