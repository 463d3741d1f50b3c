"""Collects every `Family` that a file of this package defines. To add an architecture, add a file."""

import importlib
import pkgutil

from realplan.planner.models.family import Family

_MODULES = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]

FAMILIES = {value.name: value for module in _MODULES for value in vars(module).values() if isinstance(value, Family)}


def family_named(name: object) -> Family:
    """Return the family of a `model_type`, or raise ValueError."""
    family = next((family for family in FAMILIES.values() if name in (family.name, *family.aliases)), None)
    if not family:
        raise ValueError(f"the architecture '{name}' is not known; the known ones are {', '.join(sorted(FAMILIES))}")
    return family
