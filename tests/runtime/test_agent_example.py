"""The example in plans/guess runs, and only its hints let a player win every game."""

import runpy
import shutil
from itertools import product
from pathlib import Path

import realplan
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "plans" / "guess"
GAMES = runpy.run_path(EXAMPLE / "game.py")
SECRETS = [row["secret"] for row in tiny.read_lines(EXAMPLE / "secrets.jsonl")]


def wins(game, policy):
    """Count the secrets that three guesses find. `policy` gives the guess after some observations."""
    total = 0
    for secret in SECRETS:
        environment, seen, done = GAMES[game](), (), False
        environment.reset(secret)
        while len(seen) < 3 and not done:
            observation, reward, done = environment.step(str(policy(seen)))
            total, seen = total + reward, (*seen, observation)
    return total


def test_only_a_player_who_reads_the_hints_finds_more_than_three_of_seven():
    def bisect(seen):
        return 4 + sum(step if hint == "higher" else -step for hint, step in zip(seen, (2, 1), strict=False))

    assert wins("Guess", bisect) == len(SECRETS) == 7
    assert wins("GuessWithoutHints", bisect) <= 3
    blind = [wins("Guess", lambda seen, fixed=fixed: fixed[len(seen)]) for fixed in product(range(1, 8), repeat=3)]
    assert max(blind) == 3


def test_the_example_runs(train, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model"))
    runpy.run_path(EXAMPLE / "make_model.py")["make_model"](tmp_path / "model")
    job = realplan.load_job(tmp_path / "job.yaml", {"validation": None, "batch.samples_per_prompt": 2})
    run = train(job.to_document(Path.cwd()), {"default": {"devices": 0}}, steps=1)
    responses = [line["response"] for line in tiny.read_lines(run / "rollouts.jsonl")]
    assert any("higher" in response for response in responses)
    assert any("lower" in response for response in responses)
