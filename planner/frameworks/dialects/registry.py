"""Lists the frameworks that are known."""

from realplan.planner.errors import InputError, suggest
from realplan.planner.frameworks.dialects.areal import Areal
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.openrlhf import OpenRlhf
from realplan.planner.frameworks.dialects.slime import Slime
from realplan.planner.frameworks.dialects.verl import Verl

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (Verl(), OpenRlhf(), Areal(), Slime())}


def dialect_named(name: str) -> Dialect:
    if dialect := DIALECTS.get(name.strip().lower()):
        return dialect
    raise InputError(f"'{name}' is not a known framework; {suggest(name, DIALECTS)}")
