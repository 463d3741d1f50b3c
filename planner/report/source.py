"""Says what a job that was read from another framework's config assumes, and what of that config it does not price."""

from realplan.planner.spec.job import Job


def source_remarks(job: Job) -> list[str]:
    if not (source := job.source):
        return []
    remarks = [f"Not modelled, from {source.config}: {setting}." for setting in source.unmodelled]
    for key, value in job.assumed.items():
        section, _, part = key.partition(".")
        if section == "lengths":
            remarks.append(f"Assumed: a {part} has at most {value:,} tokens. {source.config} has no such cap.")
        elif part == "reward" and job.reward_function:
            remarks.append(f"Assumed: {value} only stands in for the reward of {source.config}.")
        else:
            remarks.append(f"Assumed: {value} only gives the shape of the {part} of {source.config}.")
    return remarks
