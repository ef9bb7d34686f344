import random
import re


class Guess:
    """Find a number from hints. The reward is 1 for finding it, less 0.1 for each wrong guess."""

    def __init__(self, high: int = 10):
        self.high = high

    def reset(self, seed: int):
        self.secret = random.Random(seed).randint(1, self.high)
        return f"I am thinking of a number from 1 to {self.high}. Guess it.", {}

    def step(self, action: str):
        numbers = re.findall(r"\d{1,9}", action)
        if not numbers:
            return "Answer with a number.", -0.1, False, False, {}
        if (guess := int(numbers[-1])) == self.secret:
            return "Right.", 1.0, True, False, {}
        return f"It is {'higher' if guess < self.secret else 'lower'} than {guess}.", -0.1, False, False, {}
