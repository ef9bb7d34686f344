"""A producer: python produce.py run.yaml [BATCHES]. Its batches have fixed ids, so running it again adds nothing."""

import random
import sys

import rollstream as rs


def question(generator: random.Random) -> rs.Task:
    a, b = generator.sample(range(1, 10), 2)
    # An empty system message keeps the model's own long one out of every prompt.
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": f"Pick the bigger: {a}, {b}"}]
    return rs.Task(messages=messages, reference=str(max(a, b)), n=8)


with rs.connect(sys.argv[1], timeout=120) as run:
    for number in range(int(sys.argv[2]) if len(sys.argv) > 2 else 8):
        generator = random.Random(number)
        run.submit([question(generator) for _ in range(4)], batch_id=f"pairs-{number}")
    run.end_of_data()
