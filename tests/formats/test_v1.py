"""What the first release stored opens, shows and resumes."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.io.documents import read_document
from realplan.planner.models.catalog import SHAPES
from realplan.planner.program.instructions import Instruction
from realplan.planner.spec.models import Model
from realplan.runtime.checkpoints.compatibility import check_identity
from realplan.runtime.checkpoints.instructions import Checkpoint
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import RunSettings, train_on
from tests import tiny
from tests.runtime.test_invariance import COMPARED, responses, weights


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1")


def holds(document, earlier):
    """Whether every earlier key has its value still. There may be new ones."""
    if isinstance(earlier, dict):
        return all(key in document and holds(document[key], value) for key, value in earlier.items())
    return document == earlier


@pytest.mark.parametrize("name", ["plan.yaml", "gpu/plan.yaml"])
def test_a_plan_opens_whole(stored, name, caplog):
    realplan.load_plan(stored / name).save(stored / "again.yaml")
    earlier = read_document(stored / name)
    del earlier["predicted"]
    assert holds(read_document(stored / "again.yaml"), earlier)
    assert not caplog.records, "its profile matches, and has the same digest"


def test_the_job_means_what_it_meant(stored):
    assert holds(realplan.load_job(stored / "job.yaml").to_document(stored), read_document(stored / "plan.yaml")["job"])


def test_the_profile_opens_whole(stored):
    realplan.load_plan(stored / "plan.yaml").profile.save(stored / "again.json")
    assert holds(*(json.loads((stored / name).read_text()) for name in ("again.json", "profile.json")))


def test_the_run_shows_and_corrects_a_profile(stored):
    shown = CliRunner().invoke(app, ["show", "--run", str(stored / "run")], catch_exceptions=False)
    assert "Measured beside predicted" in shown.stdout
    assert "not run" not in shown.stdout
    assert realplan.profile(from_run=stored / "run", out=stored / "profile.json").observed.slowdowns


def test_the_run_resumes_as_it_did_in_its_release(stored, pool, caplog):
    run, expected = stored / "run", stored / "resumed"
    plan, folder = realplan.load_plan(run / "plan.yaml"), RunFolder(run, resumes=True)
    prepared = prepare(plan, folder.actor_draft)
    pool(lambda workers: train_on(workers, plan, prepared, folder, settings=RunSettings(resumes=True)))
    folder.release()
    assert "Since that checkpoint" not in caplog.text
    assert responses(run) == responses(expected)
    # Another processor may round differently.
    for line, wanted in zip(*(tiny.read_lines(path / "metrics.jsonl") for path in (run, expected)), strict=True):
        names = [name for name in COMPARED if name in wanted]
        assert [line[name] for name in names] == pytest.approx([wanted[name] for name in names], rel=1e-4, abs=1e-6)
    start, trained = weights(Path(__file__).parent / "v1" / "run" / "actor"), weights(run / "actor")
    for name, wanted in weights(expected / "actor").items():
        assert (trained[name] - wanted).norm() < 1e-3 * (wanted - start[name]).norm(), name


@pytest.mark.parametrize(
    ("key", "other_value"),
    [("algorithm.gae_lambda", 0.5), ("batch.samples_per_prompt", 2), ("data.overlong", "cut")],
)
def test_a_key_that_the_checkpoint_lacks_must_have_its_default(stored, key, other_value):
    """The checkpoint is made to look as if its release had not known these keys."""
    earlier = json.loads((stored / "run/checkpoints/step-000002/manifest.json").read_text())["identity"]
    for unknown in (key, "models.critic.shape.gated_mlp", "training.warmup_steps"):
        del earlier[unknown]

    def changes(*overrides):
        plan = realplan.load_plan(stored / "run" / "plan.yaml", overrides)
        return check_identity(earlier, prepare(plan, stored / "run" / "draft").identity, stored, "job")

    assert changes() == []
    with pytest.raises(realplan.InputError, match=f"{key} was absent and is now {other_value}"):
        changes(f"{key}={other_value}")


def test_a_run_whose_data_was_misread_resumes_with_a_warning(stored):
    earlier = json.loads((stored / "run/checkpoints/step-000002/manifest.json").read_text())["identity"]
    now = prepare(realplan.load_plan(stored / "run" / "plan.yaml"), stored / "run" / "draft").identity
    other_rows = {"data.usable_rows": "3 (abcd)"}
    (change,) = check_identity(earlier | other_rows, now, stored, "job")
    assert "corrected how this data is read" in change
    for refused in (now.values | other_rows, earlier | other_rows | {"lengths.prompt.max": 1}):
        with pytest.raises(realplan.InputError, match="usable_rows was 3"):
            check_identity(refused, now, stored, "job")


def test_a_run_that_began_without_its_models_own_head_goes_on(stored, caplog):
    path, plan = stored / "model/model.safetensors", realplan.load_plan(stored / "run" / "plan.yaml")
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, path)
    with pytest.raises(realplan.InputError, match="ties its head"):
        prepare(plan, stored / "new" / "draft")
    prepare(plan, stored / "run" / "draft")
    assert "this run began without it" in caplog.text


@pytest.mark.parametrize("correction", [{"sliding_window": 4096}, {"layers": 78}])
def test_a_plan_keeps_its_shape_when_the_catalogue_is_corrected(stored, monkeypatch, caplog, correction):
    before = realplan.load_plan(stored / "gpu/plan.yaml")
    monkeypatch.setitem(SHAPES, "qwen2.5-72b", SHAPES["qwen2.5-72b"].model_copy(update=correction))
    assert realplan.load_plan(stored / "gpu/plan.yaml").job.shapes == before.job.shapes
    assert caplog.text.count("the stored shape of qwen2.5-72b is used") == 1


def test_a_checkpoint_and_a_profile_serve_a_shape_whose_window_was_corrected(stored):
    earlier = json.loads((stored / "run/checkpoints/step-000002/manifest.json").read_text())["identity"]
    window = ["models.actor.shape.sliding_window=8", "models.actor.shape.full_attention_layers=[0]"]
    plan = realplan.load_plan(stored / "run" / "plan.yaml", window)
    assert plan.predict().basis == "profiled"
    assert len(check_identity(earlier, prepare(plan, stored / "run" / "draft").identity, stored, "job")) == 2


def test_a_stored_shape_under_another_models_name_is_refused(stored):
    with pytest.raises(realplan.InputError, match="shape is not that of llama-3-8b"):
        realplan.load_plan(stored / "gpu/plan.yaml", ["models.actor.name=llama-3-8b"])


def test_no_built_in_shape_passes_under_the_name_of_a_different_one():
    """Llama 2 and 3 at 70B differ in their vocabulary alone, which could be a correction, and gets its warning."""
    unknown = SHAPES["llama-3-8b"].model_copy(update={"layers": 3})
    bodies = {name: shape.model_copy(update={"vocab": 1}) for name, shape in SHAPES.items()}
    renamed = [(name, SHAPES[other]) for name in SHAPES for other in SHAPES if bodies[name] != bodies[other]]
    for name, shape in (*renamed, ("llama-3-70b", unknown)):
        with pytest.raises(ValueError, match="shape is not that of"):
            Model(name=name, shape=shape)


def test_a_trace_keeps_the_categories_that_it_was_released_with():
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}

    assert Checkpoint in kinds(Instruction)
    released = "Load Save Free Offload Reload StartReallocation AwaitReallocation Run Score Discard Move FusedTask"
    released += " Checkpoint Restore CheckpointSamples RestoreSamples"
    assert {getattr(kind, "category", None) for kind in kinds(Instruction)} >= set(released.split())
