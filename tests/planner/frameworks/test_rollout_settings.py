"""CUDA graphs and padding, as each framework's config states them."""

import shlex

import pytest

from realplan import InputError
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from tests.planner.frameworks.configs import FILES, REAL_LENGTHS, A

ROOMY = {
    "verl.sh": "trainer.n_gpus_per_node=8",
    "areal.yaml": "cluster.n_gpus_per_node=8",
    "slime.sh": "--hf-checkpoint Qwen3-4B --expert-model-parallel-size 1",
    "openrlhf.sh": "--generate_max_len 1024",
}
SGLANG = f"{A}.rollout.name=sglang"
SLOWER = [
    ("verl.sh", "", f"{A}.rollout.enforce_eager=True", {"cuda_graphs": False}),
    ("verl.sh", "", f"{A}.rollout.cudagraph_capture_sizes=[1,2,3]", {"cuda_graph_sequences": 3}),
    ("verl.sh", SGLANG, f"+{A}.rollout.engine_kwargs.sglang.cuda_graph_max_bs=2", {"cuda_graph_sequences": 2}),
    ("verl.sh", "", f"{A}.model.use_remove_padding=False", {"padded_micro_batches": True}),
    ("areal.yaml", "", "sglang.disable_cuda_graph=true", {"cuda_graphs": False}),
    ("areal.yaml", "", "sglang.cuda_graph_max_bs=2", {"cuda_graph_sequences": 2}),
    ("slime.sh", "", "--sglang-disable-cuda-graph", {"cuda_graphs": False}),
    ("slime.sh", "", "--sglang-cuda-graph-bs 1 2 3", {"cuda_graph_sequences": 3}),
    ("openrlhf.sh", "", "--enforce_eager", {"cuda_graphs": False}),
]


@pytest.fixture
def checked(tmp_path):
    def run(name, words, advise=False, text=None):
        (tmp_path / name).write_text(text or FILES[name])
        words = shlex.split(f"{ROOMY[name]} {words}")
        return check(tmp_path / name, words, device="h200", overrides=REAL_LENGTHS, advise=advise)

    return run


@pytest.mark.parametrize(("name", "before", "setting", "keys"), SLOWER, ids=[case[2] for case in SLOWER])
def test_a_setting_is_read_priced_and_exported(checked, name, before, setting, keys):
    plain, slower = checked(name, before), checked(name, f"{before} {setting}")
    framework = slower.reading.job.framework
    assert framework == plain.reading.job.framework.model_copy(update=keys)
    assert slower.prediction.step_s > 1.01 * plain.prediction.step_s
    assert not slower.reading.notes.unmodelled.keys() - plain.reading.notes.unmodelled.keys()

    words = export(DIALECTS[framework.name], slower.reading.plan).words
    again = check(None, words, device="h200", framework=framework.name, advise=False)
    assert {key: getattr(again.reading.job.framework, key) for key in keys} == keys


@pytest.mark.parametrize(("name", "before", "setting", "keys"), SLOWER, ids=[case[2] for case in SLOWER])
@pytest.mark.slow_except(".*enforce_eager=True")
def test_a_suggestion_undoes_it(checked, name, before, setting, keys):
    verdict = checked(name, f"{before} {setting}", advise=True)
    sections = [trial.reading.job.framework for trial in verdict.suggestions]
    assert any(getattr(section, key) != value for section in sections for key, value in keys.items())


@pytest.mark.parametrize(
    ("sizes", "largest"), [("1 2 4 8 $(seq 16 8 260)", 256), ("$(seq 5)", 5), ("1 2 $(seq 16 8 $(nproc))", None)]
)
def test_slimes_list_of_graph_sizes_is_read_as_its_scripts_write_it(checked, sizes, largest):
    verdict = checked("slime.sh", "", text=f"{FILES['slime.sh'].rstrip()} --sglang-cuda-graph-bs {sizes}\n")
    assert verdict.reading.job.framework.cuda_graph_sequences == largest
    assert any("CUDA graphs" in note for note in verdict.reading.notes.assumptions) == (largest is None)


def test_openrlhf_pads_unless_it_packs(checked):
    unpacked = FILES["openrlhf.sh"].replace(" --packing_samples", "")
    assert checked("openrlhf.sh", "", text=unpacked).reading.job.framework.padded_micro_batches
    assert not checked("openrlhf.sh", "--use_dynamic_batch", text=unpacked).reading.job.framework.padded_micro_batches


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("openrlhf.sh", "cuda_graph_sequences=4"),
        ("slime.sh", "padded_micro_batches=true"),
        ("areal.yaml", "padded_micro_batches=true"),
    ],
)
def test_an_export_that_would_drop_a_key_is_refused_by_its_name(tmp_path, name, key):
    (tmp_path / name).write_text(FILES[name])
    verdict = check(
        tmp_path / name, shlex.split(ROOMY[name]), device="h200", overrides=[f"framework.{key}"], advise=False
    )
    with pytest.raises(InputError, match=key.partition("=")[0]):
        export(verdict.dialect, verdict.reading.plan)
