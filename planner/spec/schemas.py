"""Makes the JSON Schemas of jobs and plans, for editors. Running this module writes them into the package again."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from realplan.planner.models.catalog import SHAPES
from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.call_entry import CallEntry, Part, Tail
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.devices import DATASHEETS
from realplan.planner.spec.environment import Environment
from realplan.planner.spec.job import Job, Sampling
from realplan.planner.spec.models import Model
from realplan.planner.spec.plan_file import PlanFile

SCHEMA_FOLDER = Path(__file__).with_name("json_schemas")

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_MESH = {"type": ["string", "integer", "null"], "pattern": r"^\s*\d+(\s*-\s*\d+)?\s*$"}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


# What a validator takes beyond the field's type, or in place of it.
_FIELDS: dict[type, dict[str, Callable[[Schema], Schema]]] = {
    Algorithm: {"dynamic_sampling": lambda typed: _either(typed, {"type": "boolean"})},
    CallEntry: {
        "devices": lambda _: _MESH,
        "offload": lambda typed: _either(typed, {"type": "boolean"}, {"enum": list(get_args(Part))}),
    },
    Tail: {"devices": lambda _: _MESH},
    Cluster: {"device": lambda typed: _either({"enum": list(DATASHEETS)}, typed["anyOf"][1])},
    Environment: {"tools": lambda typed: _either(typed, {"type": "string"})},
    Sampling: {"stop": lambda typed: _either(typed, typed["items"])},
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section, keys = schema["cls"], super().model_schema(schema)
        keys.pop("description", None)
        for name, widened in _FIELDS.get(section, {}).items():
            keys["properties"][name] = widened(keys["properties"][name])
        if section is Job:
            for name in keys["properties"].keys() - keys["required"]:
                keys["properties"][name] = _either(keys["properties"][name], {"type": "null"})
        if section is Model:
            # The shape is looked up where it is left out, and a config.json's keys may stand in its place.
            del keys["required"]
            inline = {"type": "object", "not": _either(*({"required": [key]} for key in keys["properties"]))}
            return _either({"type": "string", "examples": list(SHAPES)}, keys, inline)
        if shorthand := getattr(section, "shorthand", None):
            return _either(keys["properties"][shorthand], keys)
        return keys


def _with_standard_bounds(schema: Any) -> Any:
    """Rename a number's bounds, which pydantic leaves under its own names behind a validator."""
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in schema.items()}
    return [*map(_with_standard_bounds, schema)] if isinstance(schema, list) else schema


def schemas() -> dict[str, Schema]:
    """Return the schemas by the names of their files."""
    job = Job.model_json_schema(schema_generator=_Generator)
    both = models_json_schema([(Job, "validation"), (PlanFile, "validation")], schema_generator=_Generator)[1]
    plan = both["$defs"].pop("PlanFile") | both
    plan["properties"]["job"] = _either({"type": "string"}, {"$ref": "#/$defs/Job"})
    return {
        f"{kind}.json": {
            "$schema": _Generator.schema_dialect,
            **_with_standard_bounds(schema),
            "title": f"realplan {kind}",
        }
        for kind, schema in (("job", job), ("plan", plan))
    }


if __name__ == "__main__":
    for file_name, content in schemas().items():
        (SCHEMA_FOLDER / file_name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
