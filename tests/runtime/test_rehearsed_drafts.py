"""A rehearsal plays the engine step that verifies the most drafts, and the prediction covers it."""

import pytest

import realplan
from tests.runtime.test_rehearsal import JOB, SHAPE


def generation(draft_tokens, device, prompts):
    """The prompts are short, so that the prediction has no slack to hide drafts in."""
    job = JOB | {"algorithm": "generate", "models": {"actor": SHAPE}, "speculation": {"acceptance": 0.5}}
    job |= {"cluster": {"device": device, "devices_per_node": 1}, "batch": {"prompts": prompts}}
    job |= {"lengths": {"prompt": 2, "response": {"mean": 20, "max": 8192}}}
    calls = {"default": {"devices": 0, "kv_cache_gib": 0.07, "draft_tokens": draft_tokens}}
    return realplan.rehearse(realplan.load_plan({"job": job, "calls": calls})).to_dict()["calls"]["actor_generate"]


@pytest.mark.parametrize(("device", "prompts"), [("h100", 200), ("h100", 16), ("cpu", 9)])
@pytest.mark.slow
def test_drafts_add_to_the_peak_and_stay_within_the_prediction(device, prompts):
    """Two of these batches begin too large to draft."""
    plain, drafting = (generation(tokens, device, prompts) for tokens in (0, 15))
    assert plain["peak_tensor_gib"] < drafting["peak_tensor_gib"] <= drafting["predicted_peak_tensor_gib"]
