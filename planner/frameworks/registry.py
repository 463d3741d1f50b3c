"""The frameworks that are known."""

from realplan.planner.frameworks.areal import Areal
from realplan.planner.frameworks.dialect import Dialect
from realplan.planner.frameworks.openrlhf import OpenRlhf
from realplan.planner.frameworks.slime import Slime
from realplan.planner.frameworks.verl import Verl
from realplan.planner.spec.errors import InputError, suggest

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (Verl(), OpenRlhf(), Areal(), Slime())}


def dialect_named(name: str) -> Dialect:
    if dialect := DIALECTS.get(name.strip().lower()):
        return dialect
    raise InputError(f"'{name}' is not a known framework; {suggest(name, DIALECTS)}")
