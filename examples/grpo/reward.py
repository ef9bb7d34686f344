import re

import rollstream as rs


def answers_first(response: str, task: rs.Task) -> float:
    """1 for a reply that starts with the right number, and a little for starting with any number."""
    number = re.match(r"\s*(\d+)", response)
    return 0.0 if not number else 1.0 if number[1] == task.reference else 0.25
