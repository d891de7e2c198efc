import pytest
import torch

from vllm.logits_specs import LogitsSpec, Registry, Vocabulary


def build(vocabulary_size, name, **args):
    registry = Registry(Vocabulary(vocabulary_size, lambda: None))
    return registry.build(LogitsSpec(name, args))


@pytest.mark.parametrize(
    ("name", "left"), [("allow_tokens", [0, 9]), ("ban_tokens", [*range(1, 9), 10])]
)
def test_a_token_list(device, name, left):
    logits = build(11, name, ids=[9, 0])([], torch.zeros(11, device=device))
    assert logits.isfinite().nonzero().flatten().tolist() == left
