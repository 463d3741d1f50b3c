"""Writes fitted constants as the Python module that the planner imports."""

import subprocess
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any


def write_module(module: ModuleType, fitter: str, imports: str, constants: dict[str, Any]) -> None:
    """Rewrite a module with these constants, to three digits. A name may carry its annotation."""
    path = Path(str(module.__file__))
    path.write_text(
        f'"""Holds what {fitter} fitted. docs/benchmarks.md credits the measurements."""\n\n'
        f"from realplan.planner.cost.hardware.constants import {imports}\n"
        "from realplan.planner.spec.layout import Engine\n"
        + "".join(f"\n{name} = {_literal(value)}\n" for name, value in constants.items())
    )
    for command in (("check", "--select=F401", "--fix"), ("format",)):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", path], check=True)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + "".join(f"{name!r}: {_literal(each)}, " for name, each in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))})"
    if is_dataclass(value):
        stated = (field.name for field in fields(value) if getattr(value, field.name) != field.default)
        return f"{type(value).__name__}({''.join(f'{name}={_literal(getattr(value, name))}, ' for name in stated)})"
    return repr(float(f"{value:.3g}"))
