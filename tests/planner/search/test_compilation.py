"""The notice about compiling comes when numba compiles, and not when it has the code already."""

import numba

from realplan.planner.search.mcmc.compilation import announcing_compilation


def test_only_a_compilation_is_announced():
    said, doubled = [], numba.njit(lambda value: 2 * value)
    with announcing_compilation(said.append):
        doubled(1)
        assert said.pop().startswith("Compiling")
        said.clear()
        doubled(2)
    assert said == []
