"""realplan compiles plans for RLHF. These names are the whole public API."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from realplan.api import (
        DoesNotFitError,
        InputError,
        Job,
        Plan,
        RunError,
        check,
        compare,
        diagnose,
        export,
        load_job,
        load_plan,
        profile,
        rehearse,
        run,
        save_actor,
        search,
        sweep,
        update,
    )

__all__ = [
    "DoesNotFitError",
    "InputError",
    "Job",
    "Plan",
    "RunError",
    "check",
    "compare",
    "diagnose",
    "export",
    "load_job",
    "load_plan",
    "profile",
    "rehearse",
    "run",
    "save_actor",
    "search",
    "sweep",
    "update",
]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `realplan --help` waits for none of it.
    if name not in __all__:
        raise AttributeError(f"module 'realplan' has no attribute '{name}'")
    from realplan import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__]
