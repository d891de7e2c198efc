"""A backend for upstream's weight transfers that needs no GPU."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer import base, factory
from vllm.model_executor.model_loader.reload.lifecycle import (
    finish_reload,
    start_reload,
)


@dataclass
class Nothing(base.WeightTransferInitInfo):
    pass


@dataclass
class Tensors(base.WeightTransferUpdateInfo):
    weights: dict


class InProcessTransfer(base.WeightTransferEngine):
    """A transfer backend, as users register them. NCCL and IPC need a GPU."""

    init_info_cls, update_info_cls = Nothing, Tensors

    def init_transfer_engine(self, init_info):
        pass

    def start_weight_update(self):
        start_reload(self.model)

    def receive_weights(self, update_info):
        self.model.load_weights(iter(update_info.weights.items()))

    def finish_weight_update(self):
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self):
        pass


factory.WeightTransferEngineFactory.register_engine("in-process", InProcessTransfer)
TRANSFER = {"weight_transfer_config": {"backend": "in-process"}}


def transfer(llm, weights):
    llm.collective_rpc("start_weight_update")
    llm.collective_rpc("update_weights", args=({"weights": weights},))
    llm.collective_rpc("finish_weight_update")
