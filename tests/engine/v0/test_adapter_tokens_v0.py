"""The adapter-tokens patch.

This release's LoRA kernels need a GPU. So the ids come from an adapter's folder, and
the real sampler takes them, but no adapter's weights are applied.
"""

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import make_tokenizer
from engines import PROMPT, answer, engine
from vllm import SamplingParams
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.transformers_utils.tokenizer import TokenizerGroup


@pytest.fixture(scope="module")
def llm(padded):
    with engine(padded) as llm:
        yield llm


def own_ids(llm, folder):
    from vllm.vocab.v0.core.adapter_tokens import adapter_token_ids

    config = llm.llm_engine.model_config
    tokenizers = TokenizerGroup(config.tokenizer, True, 8, None)
    adapter = LoRARequest("pets", 1, str(folder))
    return adapter_token_ids(config, LoRAConfig(8, 1), tokenizers, adapter)


def test_added_tokens_are_for_their_adapter_alone(llm, tmp_path):
    assert own_ids(llm, tmp_path) == []
    make_tokenizer(1016).save_pretrained(tmp_path)
    options = [{"prompt_logprobs": 0}, {"n": 3}, {}, {"prompt_logprobs": 0}, {"n": 2}]
    params = [SamplingParams(seed=1, ignore_eos=True, **each) for each in options]
    for each in params[1::2]:
        each.adapter_token_ids = own_ids(llm, tmp_path)
    results = answer(llm, [PROMPT] * 5, params)
    highest = [max(max(o.token_ids) for o in result.outputs) for result in results]
    assert [i >= 1000 for i in highest] == [False, True, False, True, False]
    assert max(highest) < 1016


def test_without_a_tokenizer_the_rows_that_it_changes_are_its_own(llm, tmp_path):
    head = torch.zeros(1032, 8)
    head[[5, 1001]] = 1
    tensors = {"base_model.model.lm_head.lora_B.weight": head}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert own_ids(llm, tmp_path) == [1001]


def test_a_head_beyond_the_extra_rows_is_refused(llm, tmp_path):
    tensors = {"base_model.model.lm_head.lora_B.weight": torch.zeros(1300, 8)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"'pets'.*\(1300, 8\).* 1288 rows.*merge"):
        own_ids(llm, tmp_path)
