# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The options and the output of `vllm vocab`."""

import argparse
import dataclasses
import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from .id_ranges import format_ids
from .limit import default_vocab_limit, parse_vocab_limit
from .padding import VocabLimit
from .report import Checkpoint, Report, make_report

DESCRIPTION = (
    "Show a model's vocabulary sizes, the ids that would be masked, and whether it "
    "would load. It needs no GPU. The exit status is 1 if the engine would refuse "
    "the model, and 2 if the model cannot be read."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="A folder or a Hub id.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    engines = "As for the engine."
    parser.add_argument("--vocab-limit", help=engines)
    parser.add_argument("--tokenizer", help=engines)
    parser.add_argument("--revision", help=engines)
    parser.add_argument("--trust-remote-code", action="store_true", help=engines)


def run(
    args: argparse.Namespace,
    read: Callable[[argparse.Namespace], Checkpoint],
    make: Callable[[Checkpoint, VocabLimit], Report] = make_report,
) -> int:
    """Print the report, and return the exit status."""
    for handler in logging.getLogger("vllm").handlers:
        if type(handler) is logging.StreamHandler:
            handler.setStream(sys.stderr)  # stdout is for the report alone.
    try:
        given = args.vocab_limit
        limit = default_vocab_limit() if given is None else parse_vocab_limit(given)
        folder = Path(args.model)
        if any(folder.glob("adapter_config.json")) and not any(folder.glob("config.*")):
            raise ValueError("It is an adapter. Name the model that it was trained on.")
        with redirect_stdout(sys.stderr):
            report = make(read(args), limit)
    except Exception as e:
        print(f"Cannot report on {args.model}: {e}", file=sys.stderr)
        return 2
    print(json.dumps(dataclasses.asdict(report)) if args.json else as_text(report))
    return 1 if report.refusal else 0


def as_text(report: Report) -> str:
    """The report for people: one fact to a line, and then the notes."""
    masked, rowless = report.masked_token_ids, report.tokens_without_rows
    names = ", ".join(map(repr, list(rowless.values())[:8]))
    rows = [f"{count} in {name}" for name, count in report.checkpoint_rows.items()]
    loads = {True: f"yes, with {report.vocab_size} rows", False: "no", None: "unknown"}
    stock = {True: "yes", False: "no", None: "unknown"}
    edit = "none needed" if report.stock_loads else "unknown"
    if report.config_edit:
        edit = f"set {json.dumps(report.config_edit)} in config.json"
    elif report.stock_loads is False:
        edit = "none helps; give the embedding and the head the same rows"
    facts = {
        "Config's vocab_size": report.config_vocab_size,
        "Checkpoint's rows": ", ".join(rows) or "unknown",
        "Tokenizer's ids": report.tokenizer_size or "no tokenizer",
        "Masked ids": f"{len(masked)}: {format_ids(masked)}" if masked else "none",
        "Tokens without rows": (
            f"{len(rowless)}: {names} (ids {format_ids(rowless)})"
            if rowless
            else "none"
        ),
        "Loads here": loads[report.loads],
        "Loads on stock": stock[report.stock_loads],
        "Edit for stock and transformers": edit,
    } | report.more_facts()
    width = max(map(len, facts))
    table = "\n".join(f"{name:{width}}  {value}" for name, value in facts.items())
    return "\n\n".join(filter(None, [table, report.refusal, *report.notes]))
