# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm vocab`: what the engine would do with a model's vocabulary."""

import argparse
import sys
from functools import partial

from vllm.entrypoints.cli.types import CLISubcommand
from vllm.tokenizers import TokenizerLike, get_tokenizer
from vllm.transformers_utils.config import (
    get_config,
    get_hf_text_config,
    try_get_generation_config,
)
from vllm.transformers_utils.repo_utils import list_repo_files
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.vocab import command
from vllm.vocab.padding import merge_eos_ids
from vllm.vocab.report import Checkpoint
from vllm.vocab.shapes import read_vocab_shapes
from vllm.vocab.tensors import Shapes
from vllm.vocab.token_sets import is_placeholder


class VocabSubcommand(CLISubcommand):
    """The `vocab` subcommand for the vLLM CLI."""

    name = "vocab"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        sys.exit(command.run(args, read_checkpoint))

    def subparser_init(
        self, subparsers: "argparse._SubParsersAction[FlexibleArgumentParser]"
    ) -> FlexibleArgumentParser:
        parser = subparsers.add_parser(
            "vocab",
            help="Show a model's vocabulary sizes, and whether it would load.",
            description=command.DESCRIPTION,
            usage="vllm vocab MODEL [options]",
        )
        command.add_arguments(parser)
        return parser


def cmd_init() -> list[CLISubcommand]:
    return [VocabSubcommand()]


def read_checkpoint(args: argparse.Namespace) -> Checkpoint:
    """Read the model's config, tensor shapes and tokenizer, for the report.

    It makes no `ModelConfig`, which would import the model and ask for a device.
    """
    model, revision, trust = args.model, args.revision, args.trust_remote_code
    hf_config = get_config(model, trust, revision)
    text_config = get_hf_text_config(hf_config)
    generation = try_get_generation_config(model, trust, revision)
    configs = hf_config, text_config, generation
    shapes = read_vocab_shapes(
        model,
        "auto",
        partial(list_repo_files, model, revision=revision),
        revision=revision,
        cache_dir=None,
        token=None,
        will_load=False,
    )
    eos_ids = merge_eos_ids(*(getattr(each, "eos_token_id", None) for each in configs))
    tokenizer, fault = None, _find_missing_head(hf_config, shapes)
    try:
        tokenizer = _read_tokenizer(args)
    except Exception as e:
        if args.tokenizer:
            raise
        fault = (
            f"The model's tokenizer cannot be loaded: {e} Mend it, name another with "
            "--tokenizer, or start the engine with --skip-tokenizer-init."
        )
    return Checkpoint(hf_config, text_config, shapes, tokenizer, eos_ids, fault)


def _read_tokenizer(args: argparse.Namespace) -> TokenizerLike | None:
    """The tokenizer; None if transformers found no files for it, and made one up."""
    tokenizer: TokenizerLike = get_tokenizer(
        args.tokenizer or args.model,
        trust_remote_code=args.trust_remote_code,
        revision=None if args.tokenizer else args.revision,
    )
    return None if is_placeholder(tokenizer) else tokenizer


def _find_missing_head(hf_config: object, shapes: Shapes) -> str | None:
    """The loader's objection, if a model with the usual tensor names has no head."""
    architectures = getattr(hf_config, "architectures", None) or ()
    if (
        any(name.endswith("ForCausalLM") for name in architectures)
        and not getattr(hf_config, "tie_word_embeddings", True)
        and [*shapes] == ["model.embed_tokens.weight"]
    ):
        return (
            "The checkpoint has no lm_head.weight. If the model was trained with tied "
            'embeddings, set "tie_word_embeddings": true in config.json.'
        )
    return None
