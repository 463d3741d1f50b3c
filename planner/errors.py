"""Defines the errors that users see. Each carries the exit status of the command line."""

import difflib
import signal
from collections.abc import Iterable


class RealplanError(Exception):
    exit_status: int


class RunError(RealplanError):
    """A worker failed after the input had been accepted."""

    exit_status = 1


class InputError(RealplanError):
    """A file, key or argument is wrong. The message says which, and the way out."""

    exit_status = 2


class DoesNotFitError(InputError):
    """The job or the plan needs more memory than the cluster has."""

    exit_status = 3


class NoMarginError(DoesNotFitError):
    """Plans fit, but none leaves the job's margin of memory free."""


def describe_exit(code: int) -> str:
    """Say how a process ended. A negative code is a signal's."""
    return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


def suggest(word: str, known: Iterable[str]) -> str:
    """Point to the nearest known word, or list them all when none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"


def is_mistyped(word: str, known: str) -> bool:
    """Say whether two letters are swapped or one is doubled, which a ratio of likeness misses in a short word."""
    is_swapped = sorted(word) == sorted(known) and sum(map(str.__ne__, word, known)) == 2
    return is_swapped or any(word == known[: index + 1] + known[index:] for index in range(len(known)))
