# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a constraint, whichever field has brought it, once a trial has compiled it."""

from functools import partial
from weakref import WeakValueDictionary

from vllm.limits.settings import Limit
from vllm.vocab.token_table import TokenTable

from .compile.compiler import Compiler
from .errors import LogitsSpecError
from .trials.children import Answer, Job
from .trials.lanes import Trials
from .vocabulary import Vocabulary
from .waiting import Check

_ONLY_BYTES = TokenTable([*(bytes([byte]) for byte in range(256)), b""], [256], {})


class ConstraintAdmission(Trials):
    """The trials of one front end. Get it from `admission_for`."""

    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        super().__init__(partial(_new_compiler, vocabulary), model_name)
        self.vocabulary = vocabulary

    def admit(self, constraint: Job, limit: Limit, source: str) -> Check[Answer]:
        """A check that gives the compile time, and the data of any `Translation`.

        Raises `LogitsSpecError` or `Overloaded`.
        """
        _ = self.vocabulary.table
        answer = yield from self.answer_to(constraint, limit, source)
        if answer.error is not None:
            raise LogitsSpecError(answer.error)
        return answer


_in_use: WeakValueDictionary[Vocabulary, ConstraintAdmission] = WeakValueDictionary()


def admission_for(vocabulary: Vocabulary, model_name: str) -> ConstraintAdmission:
    """The one that this vocabulary's users share, for as long as one holds it."""
    return _in_use.get(vocabulary) or _in_use.setdefault(
        vocabulary, ConstraintAdmission(vocabulary, model_name)
    )


def _new_compiler(vocabulary: Vocabulary) -> Compiler:
    try:
        return Compiler(vocabulary.table)
    except LogitsSpecError:  # Upstream's backends may serve it, and need a trial too.
        return Compiler(_ONLY_BYTES)
