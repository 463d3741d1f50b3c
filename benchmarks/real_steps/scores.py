"""Scores the predictions of published RL steps, each made with its source left out of the fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from statistics import median

from benchmarks.comparison import Comparison, markdown
from benchmarks.real_steps.left_out import Exam, LeftOut
from benchmarks.real_steps.runs import COLUMNS, Run, counted_length, further_syncs, grouped, read_runs
from benchmarks.real_steps.sweeps import jobs_of, ran_out_of_memory, rankings

STEP_TARGET, STAGE_TARGET, CORRECTED_TARGET, REGRET_TARGET = 0.2, 0.25, 0.15, 0.1
HELD_TARGET = (0.7, 0.9)


@dataclass(frozen=True)
class Scores:
    comparisons: list[Comparison]
    tables: list[str]
    are_rankings_met: bool


def real_steps(folder: Path) -> Scores:
    runs, swept = read_runs(folder, "rl_steps"), read_runs(folder, "rl_layout_sweeps")
    syncs = further_syncs(runs, swept)
    left_out = LeftOut(runs + syncs)
    exams, swept_exams = left_out.examine(runs), left_out.examine([run for run in swept if run.lengths])
    ranges_s, corrected = {}, []
    for source, own in grouped((exam.run for exam in exams), lambda run: run.source).items():
        with left_out.without(source):
            ranges_s |= {run.row["id"]: run.prediction().step_range_s for run in own}
            corrected += _corrected([run for run in own if "step" in run.measured_s and run.is_steady])
    steady = {exam.run.row["id"]: exam for exam in exams if exam.run.is_steady}
    means_only = [run for run in read_runs(folder, "rl_steps", with_tails=False) if run.is_steady]
    stages = (stage for stage in COLUMNS if stage != "step")
    comparisons = [
        _steps("RL steps", list(steady.values()), ranges_s),
        *(_compared(f"RL stage `{stage}`", steady.values(), stage, STAGE_TARGET) for stage in stages),
        _compared("RL steps, from mean lengths alone", left_out.examine(means_only), "step"),
        _compared("RL steps, corrected by another run of the source", corrected, "step", CORRECTED_TARGET),
        _compared("The same pairs, uncorrected", (steady[exam.run.row["id"]] for exam in corrected), "step"),
        _compared("RL steps of Qwen3.5", (exam for exam in exams if "Qwen3.5" in exam.run.row["model"]), "step"),
        _steps("RL steps, with those of Qwen3.5", exams, ranges_s),
        _compared("RL steps of the sweeps", swept_exams, "step"),
        _compared("Further weight syncs, of 7B to 235B", left_out.examine(syncs), "update_weights"),
        _counted_lengths(runs),
    ]
    # The sweeps' table leaves out those of their runs that the table of steps has.
    swept = [run for run in runs if run.row["path"] in {other.row["path"] for other in swept}] + swept
    with left_out.without(swept[0].source):
        ranked, are_met = _rankings(jobs_of(swept))
        verdicts = _verdicts(jobs_of(swept))
        ranges_s |= {exam.run.row["id"]: exam.run.prediction().step_range_s for exam in swept_exams}
    rows = _rows(runs, exams + swept_exams, ranges_s)
    return Scores(comparisons, [rows, _sources(exams, corrected), ranked, verdicts], are_met)


def _corrected(runs: Sequence[Run]) -> Iterator[Exam]:
    """Predict each run under the correction of each other run of its framework."""
    corrections = {run.row["id"]: run.correction() for run in runs}
    for taught, run in permutations(runs, 2):
        if taught.row["framework"] == run.row["framework"]:
            yield Exam(run, run.predicted_s(corrections[taught.row["id"]]))


def _compared(title: str, exams: Iterable[Exam], stage: str, *targets: float, **notes: str | bool) -> Comparison:
    timed = [exam for exam in exams if stage in exam.predicted_s]
    predicted_s, measured_s = [e.predicted_s[stage] for e in timed], [e.run.measured_s[stage] for e in timed]
    return Comparison(title, predicted_s, measured_s, *targets, **notes)


def _counted_lengths(runs: Sequence[Run]) -> Comparison:
    """Judge the way in which the sweeps get their lengths, on the runs of their source that logged both."""
    both = [run for run in runs if run.row["path"].endswith(".csv") and run.row["seq_mean"] and run.row["mfu_logged"]]
    counted = [counted_length(run.row, run.plan.job) for run in both]
    return Comparison("Mean lengths, from logged MFU", counted, [run.row["seq_mean"] for run in both], unit="tokens")


def _steps(title: str, exams: Sequence[Exam], ranges_s: dict[str, tuple[float, float]]) -> Comparison:
    timed = [(e.run.measured_s["step"], ranges_s[e.run.row["id"]]) for e in exams if "step" in e.predicted_s]
    held = sum(low <= step_s <= high for step_s, (low, high) in timed) / len(timed)
    least, most = HELD_TARGET
    note = f"the range holds {held:.0%} (target {least:.0%} to {most:.0%})"
    return _compared(title, exams, "step", STEP_TARGET, note=note, note_holds=least <= held <= most)


def _rows(runs: Sequence[Run], exams: Sequence[Exam], ranges_s: dict[str, tuple[float, float]]) -> str:
    def cells(exam: Exam) -> list[str]:
        name, step_s = exam.run.row["id"], exam.run.measured_s.get("step")
        ratios = [f"{exam.ratio(stage):.2f}" if stage in exam.predicted_s else "" for stage in COLUMNS]
        return [name, *ratios, *([f"{step_s:.0f}", "{:.0f} to {:.0f}".format(*ranges_s[name])] if step_s else ["", ""])]

    header = ["Predicted / measured", *COLUMNS, "Measured step (s)", "Range (s)"]
    refused = [f"\n{run.row['id']} is refused: {run.refusal}" for run in runs if not run.plan]
    return "\n".join([markdown(header, map(cells, exams)), *refused])


def _sources(exams: Sequence[Exam], corrected: Sequence[Exam]) -> str:
    def error(exams: Sequence[Exam], source: str, stage: str) -> str:
        errors = [abs(e.ratio(stage) - 1) for e in exams if e.run.source == source and stage in e.predicted_s]
        return f"{median(errors):.0%}" if errors else ""

    return markdown(
        ["Median error", "Rows", *COLUMNS, "step, corrected"],
        (
            [source, len(own), *(error(exams, source, stage) for stage in COLUMNS), error(corrected, source, "step")]
            for source, own in grouped((exam.run for exam in exams), lambda run: run.source).items()
        ),
    )


def _rankings(jobs: Sequence[list[Run]]) -> tuple[str, bool]:
    ranked, rows = [ranking for job in jobs for ranking in rankings(job)], []
    for ranking in ranked:
        first_s = " to ".join(f"{time_s:.0f}" for time_s in sorted(set(ranking.first_s)))
        first = f"{ranking.first.row['id']}, {first_s} s"
        best = f"{ranking.best.row['id']}, {ranking.best.measured_s[ranking.stage]:.0f} s"
        verdict = f"{REGRET_TARGET:.0%}: {'met' if ranking.regret <= REGRET_TARGET else 'MISSED'}"
        rows.append([ranking.title, ranking.stage, ranking.layouts, first, best, f"{ranking.regret:.1%}", verdict])
    header = ["Job and cluster", "Ranked by", "Layouts", "Ranked first", "Measured best", "Slower by", "Target"]
    return markdown(header, rows), all(ranking.regret <= REGRET_TARGET for ranking in ranked)


def _verdicts(jobs: Sequence[list[Run]]) -> str:
    """List the runs that ran out of memory, and those that ran though they are predicted not to fit."""
    rows = []
    for run in (run for job in jobs for run in job):
        prediction, failed = run.prediction(), ran_out_of_memory(run)
        if failed or not prediction.fits:
            memory = f"{prediction.peak_memory_gib:.0f} of {prediction.memory_limit_gib:.0f} GiB"
            verdict = "fits" if prediction.fits else "does not fit"
            rows.append([run.row["id"], "out of memory" if failed else "ran", verdict, memory])
    return markdown(["Run", "Outcome", "Verdict", "Predicted peak"], sorted(rows, key=lambda row: row[1]))
