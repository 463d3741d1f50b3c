"""What a search says before it starts."""

import pytest

import realplan
from realplan.planner.search.search import _warn_of_preset, warn_of_limits
from tests.planner.spec import samples


@pytest.mark.parametrize("name", ["minutes", "proposals", "seed"])
def test_text_in_place_of_a_number_is_refused(name):
    assert samples.refusal(realplan.search, samples.job(), **{name: "5"}) == f"{name} must be a number, not '5'"


def test_the_lack_of_a_profile_is_mentioned_once_for_each_device(caplog):
    _warn_of_preset.cache_clear()
    for device in ("h100", "l4", "h100"):
        warn_of_limits(realplan.load_job(samples.job(), {"cluster.device": device}), None)
    assert [message.partition(" datasheet")[0] for message in caplog.messages] == [
        "No profile: planning from the h100",
        "No profile: planning from the l4",
    ]
