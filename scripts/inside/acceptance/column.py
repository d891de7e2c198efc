"""Runs one column's checks, on as few servers as their failures allow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import openai

import servers
from vllm_patches.host import process
from vllm_patches.host.errors import say

from . import setups
from .checks import CHECKS
from .installation import Installation
from .models import Models
from .served import Fault, Served, require
from .server import first_error, serving
from .table import COLUMNS, RANKS


@dataclass(frozen=True)
class Failed:
    cause: str
    log: Path


@dataclass
class Column:
    name: str
    installed: Installation
    models: Models
    log_prefix: str
    outcomes: dict[str, Failed | None] = field(default_factory=dict)
    """By check. None stands for a pass."""
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """How the workers of the last server described themselves."""
    _starts: int = 0

    def run(self, checks: list[str]) -> None:
        """Give each check its outcome.

        One server serves them all. If it does not start, each check that may be the
        cause gets one of its own, so that only the row at fault fails.
        """
        apart = [[check] for check in checks if check in setups.OWN_START]
        others = [check for check in checks if check not in setups.OWN_START]
        groups = [group for group in (others, *apart) if group]
        if len(groups) > 1 and not self._run_together(checks):
            return
        for group in groups:
            if failed := self._run_together(group):
                for check in self._left(group):
                    self._record(check, failed)

    @contextmanager
    def server(
        self, checks: list[str], log: Path, jumps: bool = True
    ) -> Iterator[Served]:
        """A ready server for these checks. Raises `Fault` if it does not start."""
        arguments = setups.arguments(
            self.installed, self.models, self.name, checks, jumps
        )
        variables = setups.variables(self.installed, self.name)
        with serving(arguments, log, **variables) as port:
            yield Served(f"http://127.0.0.1:{port}", self.models, self.name)

    def next_log(self) -> Path:
        self._starts += 1
        return process.log_file(f"{self.log_prefix}-{self.name}-{self._starts}")

    def _left(self, checks: list[str]) -> list[str]:
        return [check for check in checks if check not in self.outcomes]

    def _run_together(self, checks: list[str]) -> Failed | None:
        """Why a server did not start, or None once each check has its outcome."""
        while left := self._left(checks):
            say(f"{COLUMNS[self.name]}: starting a server")
            log = self.next_log()
            try:
                with self.server(left, log) as served:
                    self._describe(served)
                    for check in left:
                        if not self._check(check, served, log):
                            break
            except (Fault, TimeoutError, httpx.HTTPError) as fault:
                return Failed(str(fault), log)
        return None

    def _describe(self, served: Served) -> None:
        self.ranks = served.on_ranks("describe_rank")
        count = len(self.ranks)
        require(count == (2 if self.name == RANKS else 1), f"It has {count} ranks.")

    def _check(self, check: str, served: Served, log: Path) -> bool:
        """Record its outcome. Returns whether the server is fit for the next check."""
        cause, has_hung = None, False
        try:
            CHECKS[check](served)
        except (TimeoutError, openai.APITimeoutError) as error:
            cause, has_hung = str(error), True
        except Fault as fault:
            cause = str(fault)
        except Exception as error:  # An answer of another form, or none.
            cause = f"{type(error).__name__}: {error}"
        is_alive = servers.is_healthy(httpx.URL(served.url).port)
        if not is_alive:
            cause = f"The engine died: {first_error(log)}"
        self._record(check, None if cause is None else Failed(cause, log))
        return is_alive and not has_hung and (cause is None or _is_sound(served))

    def _record(self, check: str, failed: Failed | None) -> None:
        self.outcomes[check] = failed
        say(f"  {check}: {'FAIL' if failed else 'pass'}")


def _is_sound(served: Served) -> bool:
    """Whether a server that has failed a check still answers with its own weights."""
    try:
        served.require_own_model()
    except (Fault, TimeoutError, httpx.HTTPError):
        return False
    return True
