# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm vocab --adapter`: which engine options an adapter's rows need."""

import argparse
import sys
from functools import partial
from json import JSONDecodeError

import torch

from vllm.compat import PADS_EMBEDDING_FACTOR, enable_embedding_modules
from vllm.config import LoRAConfig
from vllm.entrypoints.cli.types import CLISubcommand
from vllm.lora.peft_helper import PEFTHelper
from vllm.transformers_utils.repo_utils import list_repo_files
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.vocab import command
from vllm.vocab.adapter_shapes import weights_file
from vllm.vocab.own_rows.adapter_report import AdapterReport, report_on_adapter
from vllm.vocab.own_rows.needs import Offer
from vllm.vocab.own_rows.saved import read_folder_tables
from vllm.vocab.padding import VocabLimit
from vllm.vocab.report import Checkpoint, Report, make_report
from vllm.vocab.rows import Padding
from vllm.vocab.shapes import find_vocab_files, read_file_tensors
from vllm.vocab.v1.config.adapter_room import lacking_options
from vllm.vocab.v1.frontend.subcommand import VocabSubcommand, read_checkpoint


class AdapterVocabSubcommand(VocabSubcommand):
    """The `vocab` subcommand, with the options for an adapter."""

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        make = partial(_make_report, args) if args.adapter else make_report
        sys.exit(command.run(args, read_checkpoint, make))

    def subparser_init(
        self, subparsers: "argparse._SubParsersAction[FlexibleArgumentParser]"
    ) -> FlexibleArgumentParser:
        parser = super().subparser_init(subparsers)
        add, engines = parser.add_argument, "As for the engine."
        add("--adapter", help="A LoRA adapter's folder, to compare with the model.")
        add("--enable-lora-embedding-modules", action="store_true", help=engines)
        add("--lora-extra-vocab-size", type=int, default=0, help=engines)
        add("--max-lora-whole-embeddings", type=int, default=0, help=engines)
        add("--max-loras", type=int, default=1, help=engines)
        return parser


def cmd_init() -> list[CLISubcommand]:
    return [AdapterVocabSubcommand()]


def _make_report(
    args: argparse.Namespace, checkpoint: Checkpoint, limit: VocabLimit
) -> Report:
    """The report on the model and, unless that is refused, on its adapter."""
    report = make_report(checkpoint, limit)
    if report.refusal:
        return report
    if not (report.loads and report.vocab_size):
        raise ValueError("Its embedding was not found, so no adapter can be compared.")
    offer = _find_offer(args, checkpoint, limit, report.vocab_size)
    saved = read_file_tensors(weights_file(args.adapter))
    try:
        tables = read_folder_tables(args.adapter, saved)
        _check_config(args.adapter)
    except JSONDecodeError as e:
        raise ValueError(f"The adapter's adapter_config.json is not JSON: {e}") from e
    except ValueError as e:
        refused = AdapterReport(**vars(report))
        refused.refuse(e)
        return refused
    weights: dict[str, torch.Tensor] = {}
    if tables:
        names = partial(list_repo_files, args.model, revision=args.revision)
        for path in find_vocab_files(args.model, names, args.revision):
            weights |= read_file_tensors(path)
    return report_on_adapter(report, weights, tables, offer)


def _check_config(folder: str) -> None:
    """Raise `ValueError` if every engine would refuse the adapter's config."""
    config = PEFTHelper.from_local_dir(folder, None)
    config.validate_legal(LoRAConfig(max_lora_rank=512))


def _find_offer(
    args: argparse.Namespace, checkpoint: Checkpoint, limit: VocabLimit, rows: int
) -> Offer:
    """What an engine with these options, and with 16-bit weights, could serve."""
    extra, whole = args.lora_extra_vocab_size, args.max_lora_whole_embeddings
    lora = LoRAConfig(
        max_loras=args.max_loras,
        lora_extra_vocab_size=extra,
        max_lora_whole_embeddings=whole,
    )
    if args.enable_lora_embedding_modules or extra or whole:
        enable_embedding_modules(lora)
    padding = Padding.find(checkpoint.tokenizer, limit, checkpoint.eos_ids)
    return Offer(
        rows=rows,
        used=min(padding.start or rows, rows),
        row_bytes=checkpoint.text_config.hidden_size * 2,
        is_tied=getattr(checkpoint.text_config, "tie_word_embeddings", False),
        max_loras=args.max_loras,
        extra_rows=extra,
        whole_slots=min(whole, args.max_loras),
        lacks=lacking_options(lora),
        pads_embedding_factor=PADS_EMBEDDING_FACTOR,
    )
