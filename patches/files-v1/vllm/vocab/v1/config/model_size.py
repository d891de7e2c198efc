# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes a model's vocabulary size from its checkpoint."""

import os
from fnmatch import fnmatch
from typing import TYPE_CHECKING

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import list_repo_files, resolve_revision
from vllm.transformers_utils.runai_utils import is_runai_obj_uri
from vllm.vocab.rows import (
    Padding,
    RowPolicy,
    choose_vocab_size,
    describe_mismatch,
    text_config_key,
)
from vllm.vocab.shapes import read_vocab_shapes
from vllm.vocab.tensors import Shapes
from vllm.vocab.token_ids import has_token
from vllm.vocab.v1.config.apply_limit import extra_ids, try_get_tokenizer
from vllm.vocab.v1.config.padding_mask import configured_eos_ids
from vllm.vocab.v1.config.resize import (
    is_sized_by_vocab_size,
    models_to_load,
    rows_to_follow,
    set_vocab_size,
)

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig
    from vllm.tokenizers import TokenizerLike

__all__ = [
    "Padding",
    "fit_vocab_size",
    "fit_vocab_sizes",
    "read_shapes",
    "refuse_rowless_token",
    "row_policy",
]

logger = init_logger(__name__)


def fit_vocab_sizes(vllm_config: "VllmConfig") -> None:
    """Fit the target model, and the draft model if there is one."""
    for config, load_config in models_to_load(vllm_config):
        fit_vocab_size(config, load_config)


def fit_vocab_size(config: "ModelConfig", load_config: "LoadConfig") -> None:
    """Set `vocab_size` to the checkpoint's rows, once."""
    if config.vocab_padding is not None:
        return
    config.vocab_padding = Padding()
    if not is_sized_by_vocab_size(config):
        return

    tokenizer = try_get_tokenizer(config)
    padding = Padding.find(tokenizer, config.vocab_limit, configured_eos_ids(config))
    config.vocab_padding = padding
    if not (rows := rows_to_follow(config, read_shapes(config, load_config))):
        return

    where = "config.json or in hf_overrides"
    if config.runner_type == "draft":  # hf_overrides does not reach it.
        where = f"the config.json of the draft model, {config.model}"
    if key := text_config_key(config.hf_config, config.hf_text_config):
        where += f', under "{key}"'
    size = config.get_vocab_size()
    chosen = choose_vocab_size(size, rows, tokenizer, padding, where)
    set_vocab_size(config, chosen)
    if chosen == size and config.is_multimodal_model:
        return  # Its placeholder tokens need no rows.
    if message := describe_mismatch(size, chosen, tokenizer):
        logger.warning("%s: %s", config.model, message)


def read_shapes(
    config: "ModelConfig", load_config: "LoadConfig", path: str | None = None
) -> Shapes:
    """The shapes in the files that the loader will read, or at `path`; else empty."""
    model, revision = (path, None) if path else _weights_source(config, load_config)
    if is_runai_obj_uri(model) or (
        envs.VLLM_USE_MODELSCOPE and not os.path.isdir(model)
    ):
        return {}  # The Hub may have other weights under that name.

    def list_hub_files() -> list[str]:
        ignored = load_config.ignore_patterns
        patterns = [ignored] if isinstance(ignored, str) else ignored or []
        names = list_repo_files(model, revision=revision, token=config.hf_token)
        return [name for name in names if not any(fnmatch(name, p) for p in patterns)]

    try:
        return read_vocab_shapes(
            model,
            str(load_config.load_format),
            list_hub_files,
            revision=revision,
            cache_dir=load_config.download_dir,
            token=config.hf_token,
        )
    except Exception as e:  # The loader reports a checkpoint that is unreadable.
        logger.debug("Cannot read the tensor shapes of %s: %r", model, e)
        return {}


def _weights_source(
    config: "ModelConfig", load_config: "LoadConfig"
) -> tuple[str, str | None]:
    """The folder, Hub id or URI that has the weights, and its revision."""
    # The default loader ignores `model_weights`.
    if not config.model_weights or load_config.load_format != "runai_streamer":
        return config.model, config.revision
    source = config.model_weights
    if is_runai_obj_uri(source):
        return source, None
    return source, resolve_revision(source, config.revision, config.hf_token)


def row_policy(vllm_config: "VllmConfig | None") -> RowPolicy:
    """The row counts that the model accepts. Without a config, only the exact one."""
    config = vllm_config.model_config if vllm_config else None
    if (padding := getattr(config, "vocab_padding", None)) is None:
        return RowPolicy()
    assert config is not None
    masked, extra = frozenset(config.masked_token_ids or ()), extra_ids(config)
    return RowPolicy(extra.start, padding, masked, len(extra))


def refuse_rowless_token(
    tokenizer: "TokenizerLike | None", token_id: int, rows: int, parameter: str | None
) -> None:
    """Raise `VLLMValidationError` if a prompt's id past the rows is a real token."""
    if tokenizer is not None and has_token(tokenizer, token_id):
        (token,) = tokenizer.convert_ids_to_tokens([token_id])
        raise VLLMValidationError(
            f"Token id {token_id} is out of vocabulary: the model has {rows} rows, "
            f"and none for the token {token!r}. Remove it from the prompt.",
            parameter=parameter,
        )
