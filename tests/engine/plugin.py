"""An engine-level logits processor, as upstream lets operators load them."""

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class RefusesSeed13(LogitsProcessor):
    def add_request(self, req_idx, sampling_params):
        if sampling_params.seed == 13:
            raise RuntimeError("injected")
        return False

    def apply(self, logits, ctx):
        return logits
