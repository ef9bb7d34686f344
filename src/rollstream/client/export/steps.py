"""Parses the steps that an export picks, such as `3,5-7,9-`."""

import math
import re
from dataclasses import dataclass
from typing import Self

from rollstream.errors import InputError

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{1,18})?\s*)?")


@dataclass(frozen=True)
class StepRanges:
    """A set of steps."""

    ranges: tuple[tuple[int, float], ...]
    """The first and the last step of each range."""

    @classmethod
    def parse(cls, text: str) -> Self:
        ranges = []
        for part in text.split(","):
            if not (match := _RANGE.fullmatch(part)):
                raise InputError(f"--steps: {part!r} is not a step or a range of steps. Write 3, or 3-7, or 3,5,9-")
            first = int(match[1])
            last = int(match[3]) if match[3] else math.inf if match[2] else first
            if last < first:
                raise InputError(f"--steps: the range {part.strip()} ends before it begins")
            ranges.append((first, last))
        return cls(tuple(ranges))

    def __contains__(self, step: object) -> bool:
        return isinstance(step, int) and any(first <= step <= last for first, last in self.ranges)
