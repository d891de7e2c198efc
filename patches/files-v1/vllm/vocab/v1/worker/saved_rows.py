# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What upstream's loader of adapters needs to keep their rows."""

from vllm.vocab.own_rows.differences import OwnRows
from vllm.vocab.own_rows.saved import (
    SavedTable,
    Table,
    TokenIndices,
    is_saved_rows,
    read_tables,
)
from vllm.vocab.own_rows.slots import EmbeddingSlots, HeadSlots

__all__ = [
    "EmbeddingSlots",
    "HeadSlots",
    "OwnRows",
    "SavedTable",
    "Table",
    "TokenIndices",
    "is_saved_rows",
    "read_tables",
]
