"""Draws pictures and submits a question about each: python produce.py run.yaml [BATCHES].

Its batches have fixed ids, so running it again adds nothing.
"""

import random
import sys

from PIL import Image, ImageDraw

import rollstream as rs

COLOURS = ("red", "green", "blue")
QUESTION = "Colour?\n1. Red\n2. Green\n3. Blue\nGive the number only."
SIDE = 64


def picture(colour: str, generator: random.Random) -> rs.Media:
    """A disc or a square of this colour, of any size and in any place."""
    size = generator.randint(SIDE // 2, SIDE - 8)
    left, top = (generator.randint(0, SIDE - size) for _ in range(2))
    draw = ImageDraw.Draw(canvas := Image.new("RGB", (SIDE, SIDE), "white"))
    generator.choice((draw.ellipse, draw.rectangle))((left, top, left + size, top + size), fill=colour)
    return rs.image(canvas)


def question(generator: random.Random) -> rs.Task:
    """Every task has the same text, so only the picture tells the answer."""
    answer = generator.randrange(len(COLOURS))
    content = [{"type": "image", "image": picture(COLOURS[answer], generator)}, {"type": "text", "text": QUESTION}]
    return rs.Task(messages=[{"role": "user", "content": content}], reference=str(answer + 1), n=8)


if __name__ == "__main__":
    with rs.connect(sys.argv[1], timeout=120) as run:
        for number in range(int(sys.argv[2]) if len(sys.argv) > 2 else 8):
            generator = random.Random(number)
            run.submit([question(generator) for _ in range(16)], batch_id=f"shapes-{number}")
        run.end_of_data()
