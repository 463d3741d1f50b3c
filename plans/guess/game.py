"""An environment: guess a number from the hints. It only looks for digits in a turn, and evaluates nothing."""

import re


class Guess:
    def reset(self, secret: int) -> None:
        self.secret = secret

    def step(self, text: str) -> tuple[str, float, bool]:
        digits = re.findall("[0-9]", text)
        if not digits:
            return "say a number", 0.0, False
        guess = int(digits[-1])
        if guess == self.secret:
            return "", 1.0, True
        return "higher" if self.secret > guess else "lower", 0.0, False


class GuessWithoutHints(Guess):
    """The control. Without hints, three guesses find at most three of the seven numbers."""

    def step(self, text: str) -> tuple[str, float, bool]:
        _, reward, done = super().step(text)
        return "wrong", reward, done
