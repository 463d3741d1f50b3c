"""Shows what a profile measured, and what it left to the preset."""

from collections.abc import Iterable

from realplan.planner.cost.profile.file import LinkTable, ModelTables, Profile


def profile_summary(profile: Profile) -> str:
    lines = [f"Profiled {profile.hardware}, in {profile.dtype}.", *map(_model_line, profile.models)]
    for source, verb in (("measured", "Measured"), ("preset", "From the preset")):
        if names := _listed(_link_name(table) for table in profile.links if table.source == source):
            lines.append(f"  {verb}: {names}")
    if observed := profile.observed:
        prompt, response = (length.moment(1) for length in (observed.lengths.prompt, observed.lengths.response))
        factors = ", ".join(f"{slowdown.verb} {slowdown.factor:.2f}x" for slowdown in observed.slowdowns)
        lines.append(f"  From a run: prompts of {prompt:,.0f} and responses of {response:,.0f} tokens on average")
        lines.append(f"  Its calls against their predictions: {factors}")
    return "\n".join([*lines, f"Wrote {profile.path}."])


def _model_line(model: ModelTables) -> str:
    shape, tables = model.shape, model.tables
    points, skipped = (sum(len(getattr(table, kind)) for table in tables) for kind in ("points", "skipped"))
    notes = [f"{points} points at tp {_listed(str(table.tp) for table in tables if table.points)}"]
    if skipped:
        notes.append(f"{skipped} too slow or too large, and extrapolated")
    if unmeasured := _listed(f"{table.quantity} at tp {table.tp}" for table in tables if not table.points):
        notes.append(f"from the preset: {unmeasured}")
    account = "; ".join(notes) if points else "all from the preset"
    return f"  {shape.family}, {shape.layers} layers of width {shape.hidden}: {account}"


def _link_name(table: LinkTable) -> str:
    if table.span == "inter_node":
        return "links between nodes"
    return table.operation if table.devices == 1 else f"{table.operation} over {table.devices}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
