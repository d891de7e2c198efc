# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which names a request may use, and what each one builds."""

import copy
import inspect
import json
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary

from .admitted import CheckedSpec
from .builtins import find_builtins
from .runtime.callables import Processor
from .runtime.live import LiveProcessor
from .runtime.randomness import RandomState, import_on_loan
from .spec import POSITIONAL, LogitsSpec, spec_name

ENTRY_POINT_GROUP = "vllm.logits_specs"

Factory = Callable[..., Processor]

BUILTINS = find_builtins()
CONSTRAINTS = frozenset(n for n, each in BUILTINS.items() if each.kind == "constraint")
TOKEN_LISTS = frozenset(n for n, each in BUILTINS.items() if each.kind == "token_list")

_seeded_by: dict[str, bytes] = {}
"""For each factory's module, a digest of the random seeds that importing it set. A
process imports a module only once.
"""


class Registry:
    """The built-ins, and what the operator lists in `allowed_logits_processors`.

    Listed factories are imported here, at start-up. A request only looks names up.
    """

    def __init__(self, vocabulary: Vocabulary, allowed: Iterable[str] = ()) -> None:
        self.vocabulary = vocabulary
        self._sequences: Counter[str] = Counter()
        self._tokenizers: dict[str, object] = {}
        self.factories: dict[str, Factory] = {
            name: partial(builtin.factory, vocabulary)
            for name, builtin in BUILTINS.items()
            if builtin.library is None
        }
        for name in allowed:
            if name not in self.factories:
                self.factories[name] = self._load(name)

    def listed_name(self, name: str) -> str | None:
        """The listed spelling of `name`, or None. `pkg:Class` matches `pkg.Class`."""
        dotted = name.replace(":", ".")
        return next((n for n in self.factories if n.replace(":", ".") == dotted), None)

    @property
    def names(self) -> list[str]:
        """The names that a request may use."""
        return list(self.factories)

    def check(self, spec: LogitsSpec) -> None:
        """Raise `LogitsSpecError` for a wrong name or wrong arguments.

        A user's factory is not called: it runs once per sequence, in the worker.
        """
        make = self._bind(spec)
        if spec.name in BUILTINS:
            make()

    def build(self, spec: LogitsSpec) -> Processor:
        """A new processor, for one sequence."""
        return self._bind(spec)()

    def build_for(self, entry: object) -> Processor:
        """Like `build`, for an entry of a request's list, which its sequences share.

        A constraint or a token list reads its arguments only for the first sequence.
        """
        spec = LogitsSpec.from_value(entry)
        if not isinstance(entry, CheckedSpec):  # It has bypassed admission.
            return self.build(copy.deepcopy(spec))
        if spec.name not in CONSTRAINTS | TOKEN_LISTS:
            # A factory may keep its arguments, and change them.
            return self.build(LogitsSpec.from_value(json.loads(entry.json)))
        if self not in entry.built:
            made: Any = self.build(spec)
            if entry.prepared:
                made.prepared = entry.prepared
            entry.built[self] = made
        return copy.copy(entry.built[self])

    def new_random_state(self, entry: object) -> RandomState | None:
        """A random state for one sequence's processor; None for a built-in.

        If the factory's module has seeded a generator, the states follow from that
        seed.
        """
        name = spec_name(entry)
        if name in BUILTINS:
            return None
        listed = self.listed_name(name or "")
        if listed and (seed := _seeded_by.get(_module_of(self.factories[listed]))):
            self._sequences[listed] += 1
            return RandomState(seed + f"{listed} {self._sequences[listed]}".encode())
        return RandomState()

    def _load(self, name: str) -> Factory:
        try:
            if (builtin := BUILTINS.get(name)) and builtin.library:
                module, distribution = builtin.library
                if find_spec(module) is None:
                    raise ImportError(f"run `pip install {distribution}`")
                return partial(builtin.factory, self.vocabulary)
            factory, seed = import_on_loan(partial(_import_factory, name))
            if seed:
                _seeded_by[_module_of(factory)] = seed
            inspect.signature(factory)
        except Exception as e:
            raise LogitsSpecError(
                f"Cannot load {name!r} of allowed_logits_processors: {e}"
            ) from e
        return factory

    def _bind(self, spec: LogitsSpec) -> Callable[[], Processor]:
        """The spec's factory with its arguments, which fit its signature."""
        if (name := self.listed_name(spec.name)) is None:
            listable = ":" in spec.name or "." in spec.name or spec.name in BUILTINS
            raise LogitsSpecError(
                ("not allowed here" if listable else "unknown name")
                + f". Known names: {', '.join(self.names)}. The engine's "
                "allowed_logits_processors option adds more"
            )
        factory, args = self.factories[name], dict(spec.args)
        signature, positional = inspect.signature(factory), args.pop(POSITIONAL, [])
        if positional is None and name not in BUILTINS and _is_a_processor(factory):
            return LiveProcessor(factory, crosses_processes=False).new_copy
        if positional and (name in BUILTINS or not isinstance(positional, list)):
            raise LogitsSpecError("give its arguments by name")
        positional = positional or []
        if "tokenizer" in signature.parameters:
            # Some libraries would take a string for a repository to download.
            if "tokenizer" in args:
                raise LogitsSpecError(
                    "the engine supplies tokenizer; remove it from args"
                )
            args["tokenizer"] = self.vocabulary.engine_tokenizer
        try:
            signature.bind(*positional, **args)
        except TypeError as e:
            takes = ", ".join(
                name for name in signature.parameters if name != "tokenizer"
            )
            raise LogitsSpecError(f"{e}. It takes: {takes or 'no arguments'}") from None
        if "tokenizer" not in signature.parameters:
            return partial(factory, *positional, **args)
        return lambda: factory(
            *positional, **args | {"tokenizer": self._copy_for(name)}
        )

    def _copy_for(self, name: str) -> object:
        """This factory's own copy of the tokenizer, as libraries may modify it."""
        if name not in self._tokenizers:
            self._tokenizers[name] = copy.deepcopy(self.vocabulary.engine_tokenizer)
        return self._tokenizers[name]


def _import_factory(name: str) -> Factory:
    if ":" not in name and (found := entry_points(group=ENTRY_POINT_GROUP, name=name)):
        return next(iter(found)).load()
    if ":" in name or "." in name:
        return pkgutil.resolve_name(name)
    raise LookupError(
        "it is neither module:attribute nor an entry point of the group "
        + ENTRY_POINT_GROUP
    )


def _module_of(factory: Factory) -> str:
    return getattr(factory, "__module__", None) or repr(factory)


def _is_a_processor(listed: Factory) -> bool:
    """Whether `listed` is itself a processor (takes ids and logits), not a factory."""
    parameters = inspect.signature(listed).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.name != "tokenizer"]
    by_place = [p for p in needed if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return not isinstance(listed, type) and (takes_any or len(by_place) in (2, 3))
