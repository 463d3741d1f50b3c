import os
import re
from unittest import mock

import pytest
from hypothesis import settings

import realplan
from realplan.planner.report.progress import no_status
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow cases of each wide matrix, and group the tests for two cores."""
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and not re.fullmatch("|".join(quick.args), item.callspec.id):
            item.add_marker(pytest.mark.slow)
        # The tests that share workers go one after another, and the others beside them, file by file.
        shares_workers = {"pool", "fused_pool"}.intersection(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("workers" if shares_workers else item.path.stem))


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    import torch

    torch.set_num_threads(1)  # On tiny models, threads only wait for each other.
    return tiny.save_inputs(tmp_path_factory.mktemp("inputs"))


def _shared_workers(tmp_path_factory, environment, modules=()):
    """Four workers that the tests share, because starting them takes longer than most tests. A failure ends them."""
    from realplan.runtime.launch.workers import LocalWorkers
    from realplan.runtime.worker_api import WorkerApi

    alive = []

    def use(work):
        if not alive:
            with mock.patch.dict(os.environ, environment):
                workers = LocalWorkers(4, True, tmp_path_factory.mktemp("logs"), [WorkerApi.module(), *modules])
                alive.append(workers.__enter__())
        try:
            return work(alive[0])
        except realplan.InputError:  # Refused with no request under way.
            raise
        except BaseException:
            alive.pop().__exit__()
            raise

    yield use
    for workers in alive:
        workers.__exit__()


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    yield from _shared_workers(tmp_path_factory, {})


@pytest.fixture(scope="session")
def fused_pool(tmp_path_factory):
    """Its workers run the GPU's kernels, under Triton's interpreter."""
    yield from _shared_workers(tmp_path_factory, {"TRITON_INTERPRET": "1"})


@pytest.fixture(scope="session")
def train(pool, tmp_path_factory):
    """Runs a job under the given calls on the shared workers, and returns the run's folder."""
    from realplan.runtime.output.run_folder import RunFolder
    from realplan.runtime.preflight import prepare
    from realplan.runtime.run import RunSettings, train_on

    def run(job, calls, order=None, steps=None, resume=None, on=pool, status=no_status, **settings):
        """`resume` is the folder of a run to continue."""
        plan = realplan.load_plan({"job": job, "calls": calls, "order": order})
        folder = RunFolder(resume or tmp_path_factory.mktemp("run"), resumes=bool(resume))
        prepared, settings = prepare(plan, folder.actor_draft), RunSettings(bool(resume), **settings)
        try:
            on(lambda workers: train_on(workers, plan, prepared, folder, steps, status, settings))
        finally:
            folder.release()
        return folder.path

    return run
