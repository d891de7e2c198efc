"""Loading does not depend on the model runner. test_ranks.py loads a split one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import (
    EMBEDDING,
    HEAD,
    make_weights,
    reference_greedy,
    save_architecture,
)
from engines import PROMPT, engine, greedy
from scenarios import PADDING, WEIGHTS, expected

OLD = make_weights(1016, seed=1)
TIED = reference_greedy(WEIGHTS | {HEAD: WEIGHTS[EMBEDDING]}, PROMPT, 6, PADDING)


@pytest.fixture
def copy(checkpoint, tmp_path):
    def make(**options):
        return Path(
            shutil.copytree(checkpoint(1032, 1032, 1000, **options), tmp_path / "m")
        )

    return make


def served(folder, **options):
    with engine(str(folder), **options) as llm:
        return greedy(llm, count=6)


def without(*names):
    return {name: value for name, value in WEIGHTS.items() if name not in names}


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("safetensors", "model_old.safetensors"),
        ("safetensors", "backup.safetensors"),
        ("bin", "pytorch_model_old.bin"),
        ("sharded-bin", "pytorch_model_old.bin"),
    ],
)
@pytest.mark.once
def test_a_stale_file_is_ignored(copy, log, layout, name):
    folder = copy(layout=layout)
    (torch.save if name.endswith(".bin") else save_file)(OLD, folder / name)
    assert served(folder) == expected()
    assert len(log(f"Ignoring {folder / name}")) == 1


@pytest.mark.once
def test_a_stale_head_does_not_untie(copy):
    folder = copy(tied=True, layout="sharded")
    save_file(OLD, folder / "old.safetensors")
    assert served(folder) == TIED


@pytest.mark.once
def test_files_that_disagree_are_both_named(copy):
    folder = copy()
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file(make_weights(1032, seed=1), folder / "b.safetensors")
    with pytest.raises(ValueError, match="a.safetensors and .*b.safetensors have diff"):
        served(folder)


@pytest.mark.once
def test_shards_without_an_index_that_repeat_a_tensor_load(copy):
    folder = copy()
    save_file(without(HEAD), folder / "model.safetensors")
    save_file(
        {name: WEIGHTS[name] for name in (HEAD, EMBEDDING)}, folder / "b.safetensors"
    )
    assert served(folder) == expected()


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "MistralForCausalLM"])
@pytest.mark.once
def test_a_missing_head_is_refused(copy, architecture):
    folder = copy(architectures=(architecture,))
    save_file(without(HEAD), folder / "model.safetensors")
    with pytest.raises(ValueError, match="no lm_head.weight.*tie_word_embeddings"):
        served(folder)
    assert served(folder, hf_overrides={"tie_word_embeddings": True}) == TIED


@pytest.mark.once
def test_a_bias_does_not_stand_for_its_head(tmp_path):
    weights = save_architecture(tmp_path, "gptj", rotary_dim=32).state_dict()
    del weights[HEAD]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="no lm_head.weight"):
        served(tmp_path)


@pytest.mark.once
def test_a_class_that_ignores_the_setting_is_tied(tmp_path):
    settings = {"tie_word_embeddings": True, "head_dim": 64, "num_hidden_layers": 2}
    settings |= {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    }
    model = save_architecture(tmp_path, "glm4_moe", **settings)
    assert served(tmp_path)[0] == model(torch.tensor([PROMPT])).logits[0, -1].argmax()


@pytest.mark.once
def test_tied_weights_that_are_stored_as_the_head(copy):
    folder = copy(tied=True)
    weights = without(EMBEDDING) | {HEAD: WEIGHTS[EMBEDDING]}
    save_file(weights, folder / "model.safetensors")
    assert served(folder) == TIED


@pytest.mark.once
def test_a_projection_that_one_block_lacks_is_refused(copy):
    folder = copy()
    save_file(
        without("model.layers.1.mlp.down_proj.weight"), folder / "model.safetensors"
    )
    with pytest.raises(ValueError, match="no weights for model.layers.1.mlp.down_proj"):
        served(folder)


@pytest.mark.once
def test_a_layer_that_every_block_lacks_is_named(copy, log):
    folder = copy()
    lacking = [name for name in WEIGHTS if "down_proj" in name]
    save_file(without(*lacking), folder / "model.safetensors")
    with engine(str(folder)):
        (warning,) = log("has no weights for")
    assert "2 layers" in warning and "layers.1.mlp.down_proj" in warning


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"layout": "sharded"}])
@pytest.mark.once
def test_a_valid_checkpoint_loads_without_a_warning(copy, log, options):
    assert served(copy(**options)) == (TIED if options.get("tied") else expected())
    assert not log("has no weights for") and not log("Ignoring /")


@pytest.mark.once
def test_a_pooling_model_needs_no_head(copy):
    folder = copy()
    save_file(without(HEAD), folder / "model.safetensors")
    with engine(str(folder), runner="pooling", convert="embed") as llm:
        (result,) = llm.embed([PROMPT], use_tqdm=False)
    assert len(result.outputs.embedding) == 128


@pytest.mark.gpu_runner
@pytest.mark.since("0.35.0")  # Before it, Llama's embedding cannot be quantized.
def test_a_quantized_checkpoint_loads(copy, log):
    """Its int8 embedding has tensors of other names and shapes."""
    from compressed_tensors.compressors import pack_to_int32

    folder, weights = copy(), dict(WEIGHTS)
    scale = weights[EMBEDDING].abs().amax(1, keepdim=True) / 127
    rounded = (weights.pop(EMBEDDING) / scale).round()
    weights |= {
        f"{EMBEDDING}_packed": pack_to_int32(rounded.to(torch.int8), 8).contiguous(),
        f"{EMBEDDING}_scale": scale,
        f"{EMBEDDING}_shape": torch.tensor(rounded.shape),
    }
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scheme = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": {"targets": ["re:.*embed_tokens"], "weights": scheme}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    reference = WEIGHTS | {EMBEDDING: rounded * scale}
    assert served(folder) == reference_greedy(reference, PROMPT, 6, PADDING)
    assert not log("has no weights for")
