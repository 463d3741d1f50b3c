"""Shows what a run's calls and steps took, beside the prediction."""

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.headline import with_range
from realplan.planner.report.measured import Measured
from realplan.planner.report.measured_rollouts import MeasuredRollouts
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.rollout_cells import rollout_cells
from realplan.planner.report.terminal import seconds


def measured_blocks(view: PlanView, measured: Measured) -> list[Block]:
    def row(name: str, predicted_s: float, measured_s: float | None) -> Row:
        cells = [seconds(measured_s), f"{measured_s / predicted_s:.2f}x"] if measured_s else ["not run"]
        ranged = with_range(predicted_s, prediction.uncertainty, "s")
        return Row([name, ranged if name == "step" else rough_seconds(predicted_s), *cells], view.colours.get(name, ""))

    prediction = view.prediction
    rows = [row(name, call.time_s, measured.calls_s.get(name)) for name, call in prediction.calls.items()]
    rows.append(row("step", prediction.step_s, measured.step_s))
    basis = "Medians of the run's steps after the first, which warms up."
    if measured.first_step > 1:
        last_step = measured.first_step + measured.steps - 1
        basis = f"From steps {measured.first_step} to {last_step}, since the run last resumed or switched plans."
    elif measured.steps <= 2:
        basis = "The run's second step." if measured.steps == 2 else "The run's only step, which includes warming up."
    rollouts = measured.rollouts
    if rollouts.settled_step > measured.first_step + 1:
        basis = f"From step {rollouts.settled_step} on, before which the run had yet to fill up with older responses."
    if rollouts.rounds_vary:
        basis = f"{basis.replace('Medians', 'Means')} Steps differ in their rounds of generation, which all count."
    return [
        Heading("Measured beside predicted"),
        Paragraph(basis),
        Table(("call", "predicted", "measured", "measured / predicted"), rows),
        *_rollouts_table(view, rollouts),
        *map(Paragraph, filter(None, [rollouts.start_up_caveat(view.job)])),
    ]


def _rollouts_table(view: PlanView, rollouts: MeasuredRollouts) -> list[Block]:
    predicted, seen = rollout_cells(view.prediction.rollouts._asdict()), rollout_cells(rollouts.figures)
    rows = [Row([title, cell, seen[title]]) for title, cell in predicted.items() if cell and seen[title]]
    return [Table(("rollouts", "predicted", "measured"), rows)] if rows else []
