"""Plans do not change the results of a mixture of experts."""

import pytest

from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

PLANS = {
    "ep with an idle replica": {"default": {"devices": "0-3", "ep": 4, "micro_batch_sequences": 1}},
    "ep and tp": {"default": {"devices": "0-3", "tp": 2, "ep": 2}},
    "ep and pp": {"default": {"devices": "0-3", "pp": 2, "ep": 2, "micro_batch_tokens": 18, "recompute": "full"}},
    "another ep in each call, with offload": {
        "default": {"devices": "0-3", "ep": 2, "offload": True},
        "actor_generate": {"devices": "0-3", "ep": 4},
        "critic_infer": {"devices": "2-3", "tp": 2},
    },
}


@pytest.fixture(scope="module")
def job(inputs, tmp_path_factory):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    actor = tiny.save_model(tmp_path_factory.mktemp("actor"), "mixtral", **experts)
    reward = tiny.save_model(tmp_path_factory.mktemp("reward"), "mixtral", scores=True, seed=1, **experts)
    return tiny.job(inputs, models={"actor": str(actor), "reward": str(reward)})


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("another ep.*")
def test_plan_matches_one_device(job, train, one_device, name):
    assert_same_run(train(job, PLANS[name]), one_device)
