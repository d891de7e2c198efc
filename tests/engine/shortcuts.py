"""Spares V1 engines the work in Python, PyTorch and Triton that tests nothing.

A server that is started with `as_users_do=True` takes none of these shortcuts.
"""

import functools
import gc
import importlib
import os
import sys
from dataclasses import replace

import forks

_freeze = gc.freeze
_frozen_modules = 0


def take_all():
    """Import vLLM, for this process and for all that it spawns."""
    gc.disable()  # Collections would be a fifth of the time for imports.
    importlib.import_module("vllm.entrypoints.llm")
    _freeze()
    gc.enable()
    # An engine unfreezes as it ends, and walking all modules takes ten times as long
    # as starting it. Nor may it freeze, as it would then never be freed.
    gc.freeze = gc.unfreeze = lambda: None

    # Upstream compiles four small functions, which takes each process ten seconds.
    sys.modules["torch"].compiler.set_stance("force_eager")
    if os.environ["TRITON_INTERPRET"] == "1":
        _speed_up_interpreter()
    forks.replace_spawn()
    # vLLM looks at each new architecture in a new interpreter.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = forks.result_of


def skip_modules_in_collections():
    """Keep collections from walking what was imported lately, if that is much."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 200:
        _frozen_modules = len(sys.modules)
        gc.collect()
        _freeze()


def _speed_up_interpreter():
    """Halve the time of Triton's kernels. Their code and their results stay."""
    from triton.runtime import interpreter

    # It would replace all of `triton.language` for each call, and then put it back.
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda scope: None
    # It would look for overflows in each sum and product, and then not report them.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)
