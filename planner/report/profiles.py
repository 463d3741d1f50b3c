"""Shows what a profile measured, what it left to the preset, and what a run or a log corrected."""

from collections.abc import Iterable, Sequence

from realplan.planner.cost.profile.file import LayerTable, LinkTable, Logged, ModelTables, Observed, Profile
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.layers import describe_kind
from realplan.planner.report.terminal import printable
from realplan.planner.spec.lengths import Lengths


def profile_summary(profile: Profile) -> str:
    lines = _from_a_log(profile.hardware, profile.observed) or _measured(profile)
    return "\n".join(map(printable, [*lines, f"Wrote {profile.path}."]))


def describe_logged(logged: Logged) -> str:
    """Say what a log took over its prediction."""
    parts = [f"{call} {factor:.2f}x" for call, factor in logged.calls.items()]
    if logged.weight_sync != 1:
        parts.append(f"weight sync {logged.weight_sync:.2f}x")
    if logged.between_calls_s:
        parts.append(f"{rough_seconds(logged.between_calls_s)} more between calls")
    return ", ".join(parts) or "no time changes"


def describe_lengths(lengths: Lengths) -> str:
    prompt, response = lengths.prompt.moment(1), lengths.response.moment(1)
    return f"prompts of {prompt:,.0f} and responses of {response:,.0f} tokens on average"


def _from_a_log(hardware: str, observed: Observed | None) -> list[str]:
    if not (observed and observed.logged):
        return []
    return [
        f"Corrections for {observed.logged.framework} on {hardware}. Another model takes half of each.",
        f"  From a log: {describe_lengths(observed.lengths)}",
        f"  Its times against their predictions: {describe_logged(observed.logged)}",
    ]


def _measured(profile: Profile) -> list[str]:
    lines = [f"Profiled {profile.hardware}, in {profile.dtype}."]
    for model in profile.models:
        lines += _model_lines(model)
        timed = model.engine_steps or ()
        for engine in dict.fromkeys(f"{steps.engine} {steps.version}" for steps in timed):
            degrees = ", ".join(map(str, sorted({steps.tp for steps in timed})))
            lines.append(f"    whole steps of {engine}, at tp {degrees}")
    for source, verb in (("measured", "Measured"), ("preset", "From the preset")):
        if names := _listed(_link_name(table) for table in profile.links if table.source == source):
            lines.append(f"  {verb}: {names}")
    if observed := profile.observed:
        factors = ", ".join(f"{slowdown.verb} {slowdown.factor:.2f}x" for slowdown in observed.slowdowns)
        lines.append(f"  From a run: {describe_lengths(observed.lengths)}")
        lines.append(f"  Its calls against their predictions: {factors}")
        if observed.acceptance is not None:
            lines.append(f"  Acceptance of drafted tokens: {observed.acceptance:.2f}")
        if kept := observed.kept_share:
            lines.append(f"  Share of groups kept: {kept.measured:.2f}, where the job assumed {kept.assumed:g}")
        if observed.lengths.turns:
            between = f"with observations of {observed.lengths.observation or 0:,.0f} tokens"
            lines.append(f"  Turns of a sample: {observed.lengths.turns:.3g}, {between}")
        if seen := observed.turn_time:
            lines.append(f"  Time of an answer: {seen.mean_s:.3g} s, where the job assumed {seen.assumed_s:g} s")
    return lines


def _model_lines(model: ModelTables) -> list[str]:
    """Return one line for a model, or where several kinds of layer were timed, one more for each."""
    shape, kinds = model.shape, dict.fromkeys(table.kind for table in model.tables if table.kind)
    title = f"  {shape.family}, {shape.layers} layers of width {shape.hidden}:"
    if len(kinds) < 2 or not any(table.points for table in model.tables):
        return [f"{title} {_account(model.tables)}"]
    names = {kind: f"a layer with {describe_kind(kind)}" for kind in kinds} | {None: "the ends and the optimizer"}
    accounts = {name: _account([table for table in model.tables if table.kind == kind]) for kind, name in names.items()}
    return [title, *(f"    {name}: {account}" for name, account in accounts.items())]


def _account(tables: Sequence[LayerTable]) -> str:
    points, skipped = (sum(len(getattr(table, kind)) for table in tables) for kind in ("points", "skipped"))
    notes = [f"{points} points at tp {_listed(str(table.tp) for table in tables if table.points)}"]
    if skipped:
        notes.append(f"{skipped} too slow or too large, and extrapolated")
    if unmeasured := _listed(f"{table.quantity} at tp {table.tp}" for table in tables if not table.points):
        notes.append(f"from the preset: {unmeasured}")
    return "; ".join(notes) if points else "all from the preset"


def _link_name(table: LinkTable) -> str:
    if table.span == "inter_node":
        return "links between nodes"
    return table.operation if table.devices == 1 else f"{table.operation} over {table.devices}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
