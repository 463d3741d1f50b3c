"""Downloads a job's hub data sets, once, into files that all workers read."""

import hashlib
import io
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.io.files import write_bytes
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job


def with_downloaded_data(job: Job) -> Job:
    """Return the job with a file for each of its hub data sets."""
    label, validation = job.origin.label, job.validation
    if validation and validation.data.hub:
        if not validation.data.split:
            raise InputError(f"{label}: validation.data: split is missing; name the held-out one, as in split: test")
        held_out = _downloaded(validation.data, f"{label}: validation.data")
        job = job.model_copy(update={"validation": validation.model_copy(update={"data": held_out})})
    if job.data and job.data.hub:
        job = job.model_copy(update={"data": _downloaded(job.data, f"{label}: data")})
    return job


def _downloaded(data: Data, origin: str) -> Data:
    """Save a split in the library's cache under the digest of its content, so that no later download changes it."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{origin}: a hub data set needs the datasets library; pip install 'realplan[hub]'") from None
    content = io.BytesIO()
    try:
        rows = datasets.load_dataset(data.hub, data.name, split=data.split or "train", revision=data.revision)
        rows.to_parquet(content)
    except Exception as error:  # The library raises its own errors, its transport's, and Arrow's.
        cause = " ".join(str(error).split())
        raise InputError(f"{origin}: {data.label} cannot be loaded ({type(error).__name__}: {cause:.400})") from None
    name = hashlib.sha256(content.getbuffer()).hexdigest()[:32]
    file = Path(datasets.config.HF_DATASETS_CACHE).absolute() / "realplan" / f"{name}.parquet"
    if not file.exists():
        write_bytes(file, content.getvalue())
    return data.downloaded_to(file)
