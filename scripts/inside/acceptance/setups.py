"""How `vllm serve` is started for a column's rows."""

import json
from collections.abc import Collection
from typing import Any

from .installation import Installation
from .models import RANK, Models
from .plugins import COUNT, EXTENSION, RAISE
from .table import ADAPTERS, PLAIN, RANKS, SPECULATION

OWN_START = ("mismatched_rows", "draft_model", "added_tokens")
"""The checks that change how a server starts, and so can keep it from starting."""
MODEL, LORA = "tiny", "lora"
"""The names under which the model and the plain adapter are served."""


def obstacle(installed: Installation, column: str) -> str | None:
    """Why this installation cannot run the column, if it cannot."""
    if column == RANKS and not installed.on_cpu and installed.devices < 2:
        return "It takes two devices, and one is visible."
    if column == SPECULATION and not (installed.has_triton or installed.can_interpret):
        return "It takes Triton, which this build does not run."
    return None


def variables(installed: Installation, column: str) -> dict[str, str]:
    """Those that a server gets beside this process's own."""
    own = {
        "VLLM_SERVER_DEV_MODE": "1",  # For /collective_rpc.
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_GRAMMAR_COMPILE_SECONDS": "2",
    }
    if installed.on_cpu:
        # Each process imports for 10 s, so one rank runs in the engine core's.
        own["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        own["TORCHDYNAMO_DISABLE"] = "1"  # It would need g++, and take a minute.
        if column == SPECULATION and not installed.has_triton:
            own["TRITON_INTERPRET"] = "1"
    return own


def arguments(
    installed: Installation,
    models: Models,
    column: str,
    checks: Collection[str] = (),
    jumps: bool = True,
) -> list[str]:
    """Those of `vllm serve`, but for its address, for these checks of the column."""
    options: dict[str, Any] = {
        "served_model_name": MODEL,
        "kv_cache_memory_bytes": 64 << 20,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "logprobs_mode": "processed_logprobs",
        "worker_extension_cls": EXTENSION,
        "enable_auto_tool_choice": True,
        # A server has one parser. The first writes JSON, and the second XML.
        "tool_call_parser": "hermes"
        if column in (PLAIN, SPECULATION)
        else "qwen3_coder",
    }
    # An engine without a patch lacks its options. It starts, and fails that row.
    ours: dict[str, Any] = {"allowed_logits_processors": [COUNT, RAISE]}
    ours["jump_forward"] = jumps
    if installed.on_cpu:
        options["enforce_eager"] = True
        options["kernel_config"] = {"enable_jit_warmup": False}
    else:  # Upstream's defaults compile the model, and capture graphs.
        options["gpu_memory_utilization"] = 0.05
    if column == RANKS:
        options["tensor_parallel_size"] = 2
    if column == SPECULATION:
        draft = models.draft if "draft_model" in checks else models.padded
        options["speculative_config"] = {
            "method": "draft_model",
            "model": str(draft),
            "num_speculative_tokens": 2,
        }
    if column == ADAPTERS or "added_tokens" in checks:
        options |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}
        options["lora_modules"] = f"{LORA}={models.lora}"
    if "added_tokens" in checks:
        ours["max_lora_whole_embeddings"] = 1
    options |= {name: ours[name] for name in ours if name in installed.options}
    model = models.mismatched if "mismatched_rows" in checks else models.padded
    return [str(model), *(word for each in options.items() for word in _flag(*each))]


def _flag(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *value]
    return [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
