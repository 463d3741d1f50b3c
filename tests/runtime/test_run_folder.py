import realplan
from realplan.runtime.run_folder import RunFolder
from tests import tiny


def test_starting_again_without_a_checkpoint_keeps_the_earlier_records(inputs, tmp_path):
    plan = realplan.load_plan({"job": tiny.job(inputs), "calls": {"default": {"devices": 0}}})
    for resumes in (False, True):
        folder = RunFolder(tmp_path / "run", resumes)
        assert folder.create(plan) == []
        folder.append("metrics.jsonl", [{"step": 1, "resumes": resumes}])
        folder.release()
    kept = [line for path in (tmp_path / "run").glob("metrics*") for line in tiny.read_lines(path)]
    assert sorted(line["resumes"] for line in kept) == [False, True]
