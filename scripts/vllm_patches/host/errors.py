"""Failures that a user can fix, and how they end a command."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Failure(Exception):
    """Names a cause and its remedy. Shown without a traceback."""


def say(message: str) -> None:
    """Report progress. Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


def indented(lines: Sequence[str], most: int | None = None) -> str:
    """The lines as a list within a message. Those past `most` are only counted."""
    if most is not None and len(lines) > most:
        lines = [*lines[:most], f"and {len(lines) - most} more"]
    return "".join(f"  {line}\n" for line in lines)


@contextmanager
def reported() -> Iterator[None]:
    """Turn failures and signals into a short message, after all clean-up has run."""
    interrupted = False

    def interrupt(*_: object) -> None:
        # make repeats a signal that its group got, which must not cut clean-up short.
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        yield
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to go on.")
        sys.exit(130)
