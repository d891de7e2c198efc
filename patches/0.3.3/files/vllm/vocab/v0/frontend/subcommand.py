# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`python -m vllm.entrypoints.vocab`: what the engine would do with a vocabulary."""

import argparse
import sys
from contextlib import suppress
from functools import partial

from huggingface_hub import list_repo_files
from transformers import GenerationConfig

from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.tokenizer import get_tokenizer
from vllm.vocab import command
from vllm.vocab.padding import merge_eos_ids
from vllm.vocab.report import Checkpoint
from vllm.vocab.shapes import read_vocab_shapes


def read_checkpoint(args: argparse.Namespace) -> Checkpoint:
    """Read the model's config, tensor shapes and tokenizer, for the report.

    Raises if there is no tokenizer, as this engine cannot start without one.
    """
    model, revision, trust = args.model, args.revision, args.trust_remote_code
    hf_config = get_config(model, trust, revision)
    eos_ids = merge_eos_ids(hf_config.eos_token_id)
    with suppress(OSError, ValueError):
        generation = GenerationConfig.from_pretrained(model, revision=revision)
        eos_ids |= merge_eos_ids(generation.eos_token_id)
    shapes = read_vocab_shapes(
        model,
        "auto",
        partial(list_repo_files, model, revision=revision),
        revision=revision,
        cache_dir=None,
        token=None,
        will_load=False,
    )
    tokenizer = get_tokenizer(
        args.tokenizer or model,
        trust_remote_code=trust,
        tokenizer_revision=None if args.tokenizer else revision,
    )
    return Checkpoint(hf_config, hf_config, shapes, tokenizer, eos_ids)


def main() -> None:
    """Print the report, and exit with the command's status."""
    parser = argparse.ArgumentParser(description=command.DESCRIPTION)
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args(), read_checkpoint))
