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
from typing import Any, NamedTuple

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.fingerprints import fingerprint
from vllm.constraints.vocabulary import Vocabulary

from .admitted import CheckedSpec
from .batched import BatchedProcessor
from .builtins import find_builtins
from .runtime.callables import Processor
from .runtime.live import LiveProcessor
from .runtime.randomness import RandomState, Seed, import_on_loan
from .spec import POSITIONAL, LogitsSpec, spec_name

ENTRY_POINT_GROUP = "vllm.logits_specs"

Factory = Callable[..., Processor | BatchedProcessor]

BUILTINS = find_builtins()
CONSTRAINTS = frozenset(n for n, each in BUILTINS.items() if each.kind == "constraint")
TOKEN_LISTS = frozenset(n for n, each in BUILTINS.items() if each.kind == "token_list")
BANS = frozenset(n for n, each in BUILTINS.items() if each.kind == "ban")
SAMPLERS = frozenset(n for n, each in BUILTINS.items() if each.kind == "sampler")

_FROM_THE_ENGINE = object()

_seeded_by: dict[str, bytes] = {}
"""For each factory's module, a digest of the random seeds that importing it set. A
process imports a module only once.
"""


class _Arguments(NamedTuple):
    by_place: list[Any]
    by_name: dict[str, Any]


class Preparation(NamedTuple):
    """A factory's `prepare_spec`, with one spec's arguments."""

    call: Callable[[], object]
    key: object
    """The same for calls with the same arguments."""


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

    def is_batched_class(self, name: str) -> bool:
        """Whether the listed name is that of a `BatchedProcessor`."""
        factory = self.factories[name]
        return isinstance(factory, type) and issubclass(factory, BatchedProcessor)

    def preparation(self, spec: LogitsSpec) -> Preparation | None:
        """The call that prepares the spec, if its factory has a `prepare_spec`.

        It gets those of the factory's arguments that it names, or all for `**kwargs`.
        Raises `LogitsSpecError` for a wrong name, or arguments that do not fit.
        """
        name, bound = self._bind(spec)
        prepare = getattr(self.factories[name], "prepare_spec", None)
        if prepare is None or bound is None:
            return None
        parameters = inspect.signature(self.factories[name]).parameters.values()
        given = {p.name: p.default for p in parameters if p.default is not p.empty}
        by_place = (p.name for p in parameters if p.kind < p.VAR_POSITIONAL)
        given |= dict(zip(by_place, bound.by_place, strict=False)) | bound.by_name
        named = inspect.signature(prepare).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in named.values())
        args = {
            key: value
            for key, value in given.items()
            if (takes_all or key in named) and value is not _FROM_THE_ENGINE
        }

        def call() -> object:
            own = copy.deepcopy(args)
            if "tokenizer" in named:
                own["tokenizer"] = self._copy_for(f"{name} prepare_spec")
            return prepare(**own)

        return Preparation(call, fingerprint(args) or object())

    def build(self, spec: LogitsSpec, seed: int = 0, prepared: object = None) -> Any:
        """A new processor, for one sequence."""
        name, bound = self._bind(spec)
        factory: Any = self.factories[name]
        if bound is None:
            return LiveProcessor(factory, crosses_processes=False).new_copy()
        own = {"seed": seed, "prepared": prepared}
        if bound.by_name.get("tokenizer") is _FROM_THE_ENGINE:
            own["tokenizer"] = self._copy_for(name)
        items = bound.by_name.items()
        args = {k: own[k] if v is _FROM_THE_ENGINE else v for k, v in items}
        return factory(*bound.by_place, **args)

    def build_for(self, entry: object, seed: int = 0) -> Any:
        """Like `build`, for an entry of a request's list, which its sequences share.

        A built-in reads its arguments only for the first sequence.
        """
        spec = LogitsSpec.from_value(entry)
        if not isinstance(entry, CheckedSpec):  # It has bypassed admission.
            found = self.preparation(spec)
            return self.build(copy.deepcopy(spec), seed, found and found.call())
        if spec.name not in BUILTINS:
            # A factory may keep its arguments, and change them.
            own = LogitsSpec.from_value(json.loads(entry.json))
            return self.build(own, seed, entry.notes.get("data"))
        if self not in entry.built:
            made = self.build(spec)
            if entry.prepared:
                made.prepared = entry.prepared
            entry.built[self] = made
        return copy.copy(entry.built[self])

    def new_random_state(
        self, entry: object, seed: Seed, position: int
    ) -> RandomState | None:
        """A random state for one sequence's processor; None for a built-in.

        It follows from the request's seed, or else from any that the factory's module
        has given a generator.
        """
        name = spec_name(entry)
        if name in BUILTINS:
            return None
        if seed.is_given:
            return seed.state_for(position)
        listed = self.listed_name(name or "")
        if listed and (origin := _seeded_by.get(_module_of(self.factories[listed]))):
            self._sequences[listed] += 1
            return RandomState(origin + f"{listed} {self._sequences[listed]}".encode())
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

    def _bind(self, spec: LogitsSpec) -> tuple[str, _Arguments | None]:
        """The spec's listed name, and its arguments, which fit the factory.

        Those are None if the name is that of the processor itself.
        """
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
            return name, None
        if positional and (name in BUILTINS or not isinstance(positional, list)):
            raise LogitsSpecError("give its arguments by name")
        positional = positional or []
        from_engine = [key for key in supplied(factory) if key in signature.parameters]
        # Some libraries would take a string as tokenizer for a repository to download.
        if given := [key for key in from_engine if key in args]:
            raise LogitsSpecError(
                f"the engine supplies {given[0]}; remove it from args"
            )
        if "tokenizer" in from_engine:
            _ = self.vocabulary.engine_tokenizer  # It raises if there is none.
        if _awaits_seed(signature, len(positional)):
            args.setdefault("seed", _FROM_THE_ENGINE)
        args |= dict.fromkeys(from_engine, _FROM_THE_ENGINE)
        try:
            signature.bind(*positional, **args)
        except TypeError as e:
            takes = ", ".join(p for p in signature.parameters if p not in from_engine)
            raise LogitsSpecError(f"{e}. It takes: {takes or 'no arguments'}") from None
        return name, _Arguments(positional, args)

    def _copy_for(self, name: str) -> object:
        """This factory's own copy of the tokenizer, as libraries may modify it."""
        if name not in self._tokenizers:
            self._tokenizers[name] = copy.deepcopy(self.vocabulary.engine_tokenizer)
        return self._tokenizers[name]


def supplied(factory: Factory) -> tuple[str, ...]:
    """The arguments that only the engine may give this factory, if it names them."""
    has_preparation = hasattr(factory, "prepare_spec")
    return ("tokenizer", "prepared") if has_preparation else ("tokenizer",)


def _awaits_seed(signature: inspect.Signature, num_by_place: int) -> bool:
    """Whether it takes `seed` by name, after so many arguments by place."""
    if (seed := signature.parameters.get("seed")) is None:
        return False
    is_later = list(signature.parameters).index("seed") >= num_by_place
    return seed.kind is seed.KEYWORD_ONLY or (
        seed.kind is seed.POSITIONAL_OR_KEYWORD and is_later
    )


def is_batched(entry: object) -> bool:
    """Whether an entry of an admitted list builds a `BatchedProcessor`.

    It imports nothing, so it can be asked on a rank that never builds the others.
    """
    if (name := spec_name(entry)) in BUILTINS:
        return name in BANS | SAMPLERS
    return isinstance(entry, CheckedSpec) and entry.notes.get("is_batched", False)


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
