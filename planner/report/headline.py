"""Says in a few sentences what a prediction comes to: its step, the run's hours and cost, and how sure they are."""

from collections.abc import Iterable

from realplan.planner.cost.step.prediction import LEAST_SAFE_SHARE, Prediction
from realplan.planner.cost.step.rounding import rough, rough_gib
from realplan.planner.cost.step.uncertainty import Uncertainty
from realplan.planner.report.blocks import Paragraph
from realplan.planner.report.terminal import listed
from realplan.planner.units import HOUR_S

# A shorter run is given in seconds.
_FEWEST_HOURS = 0.1


def headline(prediction: Prediction) -> list[Paragraph]:
    """Return any warning about memory, and then the step and the run with their ranges."""
    return [
        *(Paragraph(warning, "alarm") for warning in memory_warnings(prediction)),
        Paragraph(f"Predicted step: {describe_step(prediction)}.", "title"),
        *([Paragraph(run)] if (run := _run(prediction)) else []),
    ]


def describe_step(prediction: Prediction, separator: str = " ") -> str:
    """Write a step's time with its range, and call it an upper bound where it is one."""
    step = with_range(prediction.step_s, prediction.uncertainty, "s", separator)
    return f"{step},{separator}an upper bound" if prediction.step_is_upper_bound else step


def with_range(
    value: float, uncertainty: Uncertainty, unit: str = "", separator: str = " ", limit: float | None = None
) -> str:
    """Write a predicted time, or a figure in proportion to one, as in `32 s (24 to 45 s)`."""
    unit = unit and f" {unit}"
    low, middle, high = (rough(value * factor, limit) for factor in (uncertainty.low, 1, uncertainty.high))
    return f"{middle}{unit}{separator}({low} to {high}{unit})"


def explain_ranges(predictions: Iterable[Prediction]) -> str:
    """Say what the ranges of these predictions mean, and what has widened any of them."""
    predictions = list(predictions)
    sentences = ["A range is meant to hold four real steps in five."]
    if doubts := dict.fromkeys(doubt for each in predictions for doubt in each.doubts):
        sentences.append(f"It is widened for {listed(list(doubts))}.")
    if any(each.step_is_upper_bound for each in predictions):
        sentences.append("The upper bound is for responses that all reach their cap; set lengths.response.mean.")
    return " ".join(sentences)


def fullness(prediction: Prediction) -> str:
    return f"{rough_gib(prediction.peak_memory_gib)} of {rough_gib(prediction.memory_limit_gib)} GiB"


def memory_warnings(prediction: Prediction, peak_gib: float | None = None) -> list[str]:
    """Warn of each memory that the plan fits with little to spare. `peak_gib` replaces the predicted peak."""
    if not prediction.fits:
        return []
    warnings, peak_gib = [], peak_gib or prediction.peak_memory_gib
    if prediction.is_near_device_limit(peak_gib):
        free, margin = _percent_free(peak_gib, prediction.memory_limit_gib), prediction.memory_margin
        asked = f", less than the {100 * margin:g}% of cluster.memory_margin" if margin >= LEAST_SAFE_SHARE else ""
        warnings.append(f"Close to the memory limit: {free} of a device is free{asked}, so a real run may run out.")
    if prediction.near_host_limit:
        free = _percent_free(prediction.peak_host_memory_gib, prediction.host_memory_limit_gib)
        warnings.append(
            f"Close to the limit of host memory: offloading leaves {free} of a node's free. "
            "Offload less, or search with a lower cluster.host_memory_gib."
        )
    return warnings


def _percent_free(used_gib: float, limit_gib: float) -> str:
    """Round down, so that a share just short of the margin does not read as the margin."""
    percent = int(100 * (1 - used_gib / limit_gib))
    return f"about {percent}%" if percent else "under 1%"


def _run(prediction: Prediction) -> str:
    uncertainty, price = prediction.uncertainty, prediction.price_per_device_hour
    at_price = f"at {price:g} a device-hour" if price else ""
    if prediction.run_hours is None:
        if prediction.step_cost is None:
            return ""
        cost = with_range(prediction.step_cost, uncertainty)
        return f"A step costs {cost} {at_price}. For the run's hours and cost, set training.steps."
    if prediction.run_hours < _FEWEST_HOURS:
        duration = with_range(prediction.run_hours * HOUR_S, uncertainty, "s")
    else:
        duration = with_range(prediction.run_hours, uncertainty, "h")
    cost = f", costing {with_range(prediction.run_cost, uncertainty)} {at_price}" if prediction.run_cost else ""
    steps = "one step" if prediction.steps == 1 else f"{prediction.steps:,} steps"
    return f"Predicted run of {steps}: {duration}{cost}."
