"""A task that a tiny model can learn only by reading its prompt: answer with digits, or with letters."""

from pathlib import Path

import rollstream as rs

EXAMPLES = Path(__file__).parents[2] / "examples" / "grpo"
WANTED = {"1111": "0123456789", "aaaa": "abcdefghij"}
REWARD = """
def reward(response, task):
    return sum(character in task.reference for character in response) / 4
"""


def toy_tasks(count, n=8):
    prompts = list(WANTED) * count
    return [rs.Task(id=f"q{i}", prompt=prompts[i], reference=WANTED[prompts[i]], n=n) for i in range(count)]
