# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ends requests that cannot go on, each with its cause, so that the queue moves."""

from typing import TYPE_CHECKING

from vllm.core.block_manager import AllocStatus
from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams
from vllm.sequence import SequenceGroup, SequenceStatus

if TYPE_CHECKING:
    from vllm.core.scheduler import Scheduler, SchedulerOutputs
    from vllm.engine.llm_engine import LLMEngine

logger = init_logger(__name__)

_MAX_LENGTH_PENALTY = 50  # A million tokens to this power still fit a float.
_MORE_CACHE = "or give the cache more room with gpu_memory_utilization"


class RequestError(ValueError):
    """One request has failed. The engine and the other requests are unharmed."""


class BusyError(RuntimeError):
    """The engine cannot take the request in now. It may be sent again."""


def check_admissible(
    engine: "LLMEngine", prompt_ids: list[int], params: SamplingParams
) -> None:
    """Raise `RequestError` for a request that would hang or end the engine."""
    if not prompt_ids:
        raise RequestError("The prompt is empty.")
    vocab_size = engine.model_config.get_vocab_size()
    most = engine.scheduler_config.max_num_seqs
    if params.best_of > most:
        raise RequestError(
            f"The request needs {params.best_of} sequences at once (n or best_of), "
            f"but max_num_seqs is {most}. Ask for fewer, or raise max_num_seqs."
        )
    # Past these, the sampler raises for the whole batch, or divides -inf by inf.
    limits = {
        "logprobs": (0, vocab_size),
        "prompt_logprobs": (0, vocab_size),
        "seed": (-(2**63), 2**64 - 1),
        "temperature": (0, 65504),
        "length_penalty": (-_MAX_LENGTH_PENALTY, _MAX_LENGTH_PENALTY),
    }
    for name, (low, high) in limits.items():
        if (value := getattr(params, name)) is not None and not low <= value <= high:
            raise RequestError(f"{name} must be between {low} and {high}.")


def fail(scheduler: "Scheduler", group: SequenceGroup, message: str) -> None:
    """Finish a group and free its blocks. The caller takes it out of its queue."""
    logger.warning("Request %s failed: %s", group.request_id, message)
    group.error = message
    for sequence in group.get_unfinished_seqs():
        sequence.status = SequenceStatus.FINISHED_ABORTED
        scheduler.free_seq(sequence)


def fail_unswappable(scheduler: "Scheduler", group: SequenceGroup) -> None:
    """Fail a group that must leave the cache and does not fit the swap space."""
    blocks = len(scheduler.block_manager._get_physical_blocks(group))
    fail(
        scheduler,
        group,
        "The KV cache is full, and the swap space cannot take this request's "
        f"{_tokens(scheduler, blocks)}"
        f" tokens. Raise swap_space, lower n, {_MORE_CACHE}.",
    )
    scheduler.failed.append(group)


def report_failures(scheduler: "Scheduler", outputs: "SchedulerOutputs") -> None:
    """After scheduling: add to the ignored groups those that would wait for ever."""
    for group in outputs.ignored_seq_groups:
        group.error = _why_ignored(scheduler, group)
    # With nothing running, the cache is as empty as it will ever be.
    if not scheduler.running:
        _fail_stuck(scheduler)
    outputs.ignored_seq_groups += scheduler.failed
    scheduler.failed = []


def _fail_stuck(scheduler: "Scheduler") -> None:
    """Fail the first group in line if even an idle cache has no room for it."""
    blocks = scheduler.block_manager
    if scheduler.swapped:
        group = scheduler.swapped[0]
        if blocks.can_swap_in(group):
            return
        scheduler.swapped.popleft()
        needed = len(blocks._get_physical_blocks(group)) + group.num_unfinished_seqs()
        remedy = "Lower n, best_of or max_tokens"
    elif scheduler.waiting:
        group = scheduler.waiting[0]
        if blocks.can_allocate(group) != AllocStatus.LATER:
            return
        scheduler.waiting.popleft()
        needed = len(group.get_seqs()[0].logical_token_blocks)
        remedy = "Cached prefixes hold the rest. Use fewer of them"
    else:
        return
    free = blocks.get_num_free_gpu_blocks() - blocks.watermark_blocks
    fail(
        scheduler,
        group,
        f"The request needs room for {_tokens(scheduler, needed)} tokens in the KV "
        f"cache, which has {_tokens(scheduler, free)} available. "
        f"{remedy}, {_MORE_CACHE}.",
    )
    scheduler.failed.append(group)


def _why_ignored(scheduler: "Scheduler", group: SequenceGroup) -> str:
    """The message for a group that the scheduler found too long."""
    sequence = group.get_seqs()[0]
    length, started = sequence.get_len(), sequence.get_output_len() > 0
    shorten = "Lower max_tokens" if started else "Shorten the prompt"
    if length > scheduler.prompt_limit:
        return (
            f"The request has {length} tokens, but max_model_len is "
            f"{scheduler.prompt_limit}. {shorten}, or raise max_model_len."
        )
    blocks = scheduler.block_manager
    usable = _tokens(scheduler, blocks.num_total_gpu_blocks - blocks.watermark_blocks)
    return (
        f"The request needs room for {length} tokens in the KV cache, which has "
        f"{usable} available. {shorten}, {_MORE_CACHE}."
    )


def _tokens(scheduler: "Scheduler", blocks: int) -> int:
    return blocks * scheduler.cache_config.block_size
