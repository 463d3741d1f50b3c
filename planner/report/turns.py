"""Says what a prediction takes as given about an agent's turns, and what they cost its plan."""

from collections.abc import Iterator

from realplan.planner.cost.calls.generation import round_sequences, running_and_cached
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import prices_of_run
from realplan.planner.cost.calls.turns import turns_of
from realplan.planner.cost.step.rounding import rough, rough_seconds
from realplan.planner.report.plan_view import PlanView
from realplan.planner.spec.environment import Environment


def assumed_turns(view: PlanView) -> str:
    """Name the turns, the observations and the time of an answer, and say where each comes from."""
    job, observed = view.job, view.costs.profile.observed if view.costs.profile else None
    if not (environment := job.environment):
        return ""
    if not (turns := turns_of(job)):
        return "" if job.lengths.turns else "Assumed: a sample has one turn, and waits for nothing (lengths.turns)."
    sentences = []
    between = f"with observations of {turns.observation:,.0f} tokens"
    if not job.lengths.turns:
        sentences.append(
            f"Assumed: every sample has {turns.mean_count:,.0f} turns, and no observations (lengths.turns)."
        )
    elif observed and observed.lengths.turns == job.lengths.turns != observed.assumed_lengths.turns:
        sentences.append(f"Measured: a sample has {turns.mean_count:.3g} turns, {between}.")
    else:
        sentences.append(
            f"Assumed: a sample has {turns.mean_count:.3g} turns, {between} (lengths.turns, .observation)."
        )
    answer = f"an answer takes {rough_seconds(turns.time_s)}, give or take {rough_seconds(turns.deviation_s)}"
    if observed and observed.turn_time and observed.turn_time.mean_s == environment.time_per_turn_s:
        sentences.append(f"Measured: {answer}.")
    elif turns.time_s:
        sentences.append(f"Assumed: {answer} (environment.time_per_turn_s, .turn_deviation_s).")
    else:
        sentences.append("Assumed: the environment answers at once (environment.time_per_turn_s).")
    if job.framework and environment.concurrency != Environment().concurrency:
        sentences.append("environment.concurrency is not priced, since a framework bounds its tools in its own way.")
    if not job.framework and turns.time_s > environment.timeout_s:
        sentences.append(f"Answers would time out after {environment.timeout_s:g} s (environment.timeout_s).")
    return " ".join(sentences)


def explain_turns(view: PlanView) -> Iterator[str]:
    """Yield a paragraph on the tokens that an agent draws, its waits, and what its replicas lack for them."""
    job, call = view.job, view.job.dataflow.generator
    if not (call and job.environment and (turns := turns_of(job))):
        return
    run, figures, sentences = view.runs[call.name], view.prediction.rollouts, []
    if turns.observation:
        sentences.append(
            f"Of a response's {job.lengths.response.moment(1):,.0f} tokens, {turns.drawn_tokens:,.0f} are decoded and "
            "trained on. The others are observations, which are prefilled, and which later calls read all the same."
        )
    if figures.wait_s and figures.longest_wait_s:
        sentences.append(
            f"A sample waits {rough_seconds(figures.wait_s)} for the environment while the others go on, and the "
            f"unluckiest about {rough_seconds(figures.longest_wait_s)}, which more devices would not shorten."
        )
    layouts, drafts = LayoutBatch.of(view.costs, call.model, run.layout), run.options.draft_tokens
    sequences, most = round_sequences(layouts, call).item(), job.environment.concurrency
    if not job.framework and sequences > most and sequences / most * turns.wait_s > (figures.longest_wait_s or 0):
        sentences.append(
            f"A replica's {sequences:,.0f} samples queue for {most:,} calls at a time (environment.concurrency), "
            f"which takes at least {rough_seconds(sequences / most * turns.wait_s)}."
        )
    held = running_and_cached(layouts, call, drafts)[1].max(initial=0)
    if turns.mean_count > 1 and held > (cache := prices_of_run(layouts, run).cache_tokens.item()):
        sentences.append(
            f"At its fullest the KV cache holds {rough(cache)} of {rough(held)} tokens, so some samples are prefilled "
            "again after an answer."
        )
    if sentences:
        yield " ".join(sentences)
