"""The user's code shares a worker's process with Megatron, and neither changes torch for the other."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from realplan.runtime.user.torch_settings import TorchSettings
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run


@torch.no_grad()
def through_transformers(process, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.model.rotary_emb.inv_freq.tolist(), model(torch.arange(9)[None]).logits.numpy()


def test_a_transformers_model_that_a_worker_loads_is_right(pool, inputs):
    _, expected = through_transformers(None, inputs / "actor")
    for frequencies, logits in probes.ask(pool, through_transformers, inputs / "actor"):
        assert frequencies == pytest.approx([1, 0.1, 0.01, 0.001])
        assert logits == pytest.approx(expected, abs=1e-5)


def view_of_torch(process):
    def fails(attempt):
        try:
            attempt()
        except (AssertionError, RuntimeError):
            return True
        return False

    with torch.device("meta"):
        places = {made.device.type for made in (torch.zeros(1), torch.ones(1), torch.tensor(1))}
    on_cuda = torch.cuda.current_device, torch.ones(1).cuda, lambda: torch.zeros(1, device="cuda")
    return places, torch.ones(1).type(), torch.cuda.is_available(), all(map(fails, on_cuda))


def test_a_cpu_worker_does_not_pretend_to_the_user_that_it_has_a_gpu(pool):
    assert probes.ask(pool, view_of_torch)[0] == ({"meta"}, "torch.FloatTensor", False, True)


def observed():
    made = torch.ones(1, requires_grad=True) * 2
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    return made.requires_grad, made.dtype, made.device, torch.get_num_threads(), precisions


CHANGES = {
    "grad mode": lambda: torch.set_grad_enabled(False),
    "dtype": lambda: torch.set_default_dtype(torch.bfloat16),
    "device": lambda: torch.set_default_device("meta"),
    "threads": lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision of one backend": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "fp32_precision of all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_holds_for_the_code_that_made_it_and_for_no_other(change):
    ours, settings = observed(), TorchSettings()
    with settings.applied():
        CHANGES[change]()
        theirs = observed()
    assert observed() == ours != theirs
    with settings.applied():
        assert observed() == theirs
    assert observed() == ours
    assert torch.get_float32_matmul_precision() == "highest"


CARELESS_REWARD = """
import torch
torch.set_grad_enabled(False)

def careless(solution_str):
    assert not torch.is_grad_enabled()
    torch.set_default_dtype(torch.bfloat16)
    return even_share(None, solution_str, None)
"""


def test_a_reward_that_changes_torchs_settings_leaves_the_training_alone(inputs, train, tmp_path):
    (tmp_path / "careless.py").write_text(tiny.REWARD_SOURCE + CARELESS_REWARD)
    job, runs = tiny.job(inputs), []
    for reward in (f"{inputs}/rewards.py:even_share", f"{tmp_path}/careless.py:careless"):
        job["models"]["reward"] = reward
        with TorchSettings().applied():  # This process imports the file too.
            runs.append(train(job, ONE_DEVICE, steps=2))
    assert_same_run(*runs)
