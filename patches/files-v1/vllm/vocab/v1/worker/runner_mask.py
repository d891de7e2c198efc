# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model runner's padding mask, which spares each adapter's own tokens."""

from vllm.v1.core.sched.output import NewRequestData
from vllm.vocab.adapter_mask import AdapterMask


class RunnerMask(AdapterMask):
    def add_request(self, slot: int, request: NewRequestData) -> None:
        """Let the request in this slot sample the ids that its adapter adds."""
        if request.lora_request and request.sampling_params:
            self.add(slot, request.sampling_params._adapter_token_ids)
