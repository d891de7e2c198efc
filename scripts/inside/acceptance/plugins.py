"""What the servers' workers import: users' processors, and a worker extension."""

from typing import Any

import torch

COUNT, RAISE = "acceptance.plugins:Count", "acceptance.plugins:Raise"
EXTENSION = "acceptance.plugins.Describing"
CAUSE = "this processor gives up"


class Count:
    """Forces `first`, and the next id at each further call."""

    def __init__(self, first: int) -> None:
        self.next = first

    def __call__(self, output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
        logits[self.next] = torch.inf
        self.next += 1
        return logits


class Raise:
    """Fails at the third token."""

    def __call__(self, output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
        if len(output_ids) >= 2:
            raise RuntimeError(CAUSE)
        return logits


class Describing:
    model_runner: Any
    vllm_config: Any

    def describe_rank(self) -> dict[str, Any]:
        """What this worker really runs, whatever was asked for."""
        from vllm.compilation.counter import compilation_counter

        config = self.vllm_config
        return {
            "runner": type(self.model_runner).__name__,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "is_async": bool(config.scheduler_config.async_scheduling),
            "graphs": compilation_counter.num_cudagraph_captured,
        }
