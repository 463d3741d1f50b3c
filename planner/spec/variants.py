"""Makes the jobs that differ from one in a single lever, to price what that lever gains."""

from realplan.planner.spec.job import Job, Speculation


def with_partial_rollouts(job: Job, tokens: int) -> Job:
    return _with(job, training=job.training.model_copy(update={"partial_rollout_tokens": tokens}))


def with_acceptance(job: Job, acceptance: float) -> Job:
    return _with(job, speculation=Speculation(acceptance=acceptance))


def without_partial_rollouts(job: Job) -> Job:
    """Return the job without them, and without its pins, one of which may name the call that only they need."""
    return _with(job, training=job.training.model_copy(update={"partial_rollout_tokens": None}), pin={})


def without_dynamic_sampling(job: Job) -> Job:
    """Return the job without it, and without a limit on tokens that only lets its surplus groups wait."""
    if (job.training.partial_rollout_tokens or 0) >= job.lengths.response.max:
        job = without_partial_rollouts(job)
    return _with(job, algorithm=job.algorithm.model_copy(update={"dynamic_sampling": None}))


def _with(job: Job, **sections: object) -> Job:
    """Check the job anew, which raises ValueError if it cannot take these. A copy would keep the earlier dataflow."""
    return Job.model_validate({name: getattr(job, name) for name in Job.model_fields} | sections)
