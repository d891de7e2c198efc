# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules for a checkpoint whose vocabulary rows differ from its config.

Trained rows are never dropped, and missing rows are never made up.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from .id_ranges import format_ids
from .padding import VocabLimit, looks_like_padding
from .tensors import VocabRowsError
from .token_ids import Tokenizer, has_token
from .token_sets import end_of_tokens


def text_config_key(hf_config: object, text_config: object) -> str | None:
    """The key under which config.json nests the text model's settings, if it does."""
    return next((k for k, v in vars(hf_config).items() if v is text_config), None)


@dataclass(frozen=True)
class Padding:
    """Which trailing rows carry nothing, so that tensors may differ in them."""

    start: int | None = None
    """The first id above every token, or None if that is unknown."""
    is_stated: bool = False
    """Whether the user says that all rows from there on are padding."""
    may_have_grown: bool = False
    """Whether weights now come without their tokenizer, which may have more tokens."""

    @classmethod
    def find(
        cls, tokenizer: Tokenizer | None, limit: VocabLimit, eos: Iterable[int]
    ) -> "Padding":
        """The padding that lies above every token, every EOS id and a numeric limit."""
        end = None if tokenizer is None else end_of_tokens(tokenizer)
        return cls.above(end, limit, eos)

    @classmethod
    def above(cls, end: int | None, limit: VocabLimit, eos: Iterable[int]) -> "Padding":
        """Like `find`, for a tokenizer whose ids are below `end`."""
        ends = [each for each in (end, limit) if isinstance(each, int)]
        if not ends:
            return cls()
        return cls(max(*ends, *(i + 1 for i in eos), 0), limit not in ("auto", "off"))

    def covers(self, rows: int, other_rows: int) -> bool:
        """Whether two row counts differ only in padding."""
        if self.start is None or min(rows, other_rows) < self.start:
            return False
        return self.is_stated or looks_like_padding(self.start, max(rows, other_rows))


def choose_vocab_size(
    size: int,
    rows: Mapping[str, int],
    tokenizer: Tokenizer | None,
    padding: Padding,
    where: str = "config.json or in hf_overrides",
) -> int:
    """The size to build the model with, given the config's and the tensors'.

    Raises `VocabRowsError` if a token within the config's size has no row. `where`
    tells the user where this model's vocab_size can be set.
    """
    fewest, most = min(rows.values()), max(rows.values())
    if fewest != most and not padding.covers(fewest, most):
        # Some models mean this. For the others, loading names the tensor.
        return size if size in (fewest, most) else most
    if tokenizer is not None and (
        lost := [i for i in range(fewest, size) if has_token(tokenizer, i)]
    ):
        name = min(rows, key=rows.__getitem__)
        tokens = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(lost[:8])))
        raise VocabRowsError(
            f"The config has vocab_size={size}, but {name} has only {fewest} rows, "
            f"so {len(lost)} tokens have none: {tokens} (ids {format_ids(lost)}). "
            "Save the checkpoint again with its resized embeddings. To load it "
            f'without those tokens, set "vocab_size": {fewest} in {where}.'
        )
    return fewest


def describe_mismatch(
    size: int, chosen: int, tokenizer: Tokenizer | None
) -> str | None:
    """A warning about sizes that load but disagree, or None if they agree."""
    end = None if tokenizer is None else end_of_tokens(tokenizer)
    rowless = end is not None and end > chosen
    if size == chosen and not rowless:
        return None
    message = (
        f"Vocabulary sizes differ: the config says {size}, the checkpoint has "
        f"{chosen} rows"
        + ("" if end is None else f", the tokenizer has {end} ids")
        + f". Using {chosen}."
    )
    if rowless:
        message += f" Tokens from id {chosen} on have no row and cannot be used."
    return message


@dataclass(frozen=True)
class RowPolicy:
    """Which row counts a running model accepts for its vocabulary tensors."""

    size: int = 0
    padding: Padding = Padding()
    masked: frozenset[int] = frozenset()
    extra: int = 0
    """Rows that the model has beyond `size`, for adapters. No checkpoint has them."""

    def check(
        self, name: str, shape: Sequence[int], dim: int, want: int, size: int
    ) -> None:
        """Raise `VocabRowsError` unless `shape[dim]` is `want`, padding aside.

        `size` is the layer's number of ids; it exceeds `want` if ids are packed.
        """
        if shape[dim] == want:
            return
        rows = shape[dim] * (size // want)
        between = format_ids(range(min(rows, size), max(rows, size)))
        if size != self.size:
            cause = "Check that the config belongs to these weights."
        elif rows > size and self.padding.may_have_grown:
            cause = (
                f"Ids {between} may be new tokens, as no tokenizer came with them, and "
                "a running model cannot grow. Save the resized model, and start the "
                "engine from that. If they are padding, set VLLM_VOCAB_LIMIT=tokenizer."
            )
        elif not self.padding.covers(rows, size):
            cause = (
                f"Ids {between} are not known to be padding. Give the embedding and "
                "the head the same rows, and set vocab_size to that number in "
                "config.json or in hf_overrides."
            )
        elif not self.masked.issuperset(range(rows, size)):
            # A row of zeros scores 0, which can beat every trained row.
            cause = (
                f"Ids {between} would have no weights but could be sampled. Mask "
                f"them with vocab_limit={rows}, or send all rows."
            )
        else:
            return
        expected = (*shape[:dim], want, *shape[dim + 1 :])
        raise VocabRowsError(
            f"{name} has shape {tuple(shape)}, but the model needs {expected}. {cause}"
        )

    def fit(
        self, name: str, weight: torch.Tensor, dim: int, want: int, size: int
    ) -> torch.Tensor:
        """`weight` with exactly `want` rows, if `check` accepts it."""
        if self.extra and size == self.size + self.extra:
            own = self.fit(name, weight, dim, self.size // (size // want), self.size)
            return with_mean_rows(own, dim, want)
        self.check(name, weight.shape, dim, want, size)
        if weight.shape[dim] >= want:
            return weight.narrow(dim, 0, want)
        missing = list(weight.shape)
        missing[dim] = want - weight.shape[dim]
        return torch.cat([weight, weight.new_zeros(missing)], dim)


def with_mean_rows(weight: torch.Tensor, dim: int, want: int) -> torch.Tensor:
    """`weight` grown to `want` rows, which start at the mean, as in transformers.

    Quantized rows start at zero.
    """
    if weight.shape[dim] == want:
        return weight
    missing = list(weight.shape)
    missing[dim] = want - weight.shape[dim]
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return torch.cat([weight, weight.new_zeros(missing)], dim)
    return torch.cat([weight, weight.mean(dim, keepdim=True).expand(missing)], dim)
