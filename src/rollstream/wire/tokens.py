"""Sampled tokens with all that is known about each, as they travel from an engine to an experience."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.errors import RollstreamError
from rollstream.wire.experience import Floats, Ids, Span


class Tokens(msgspec.Struct, array_like=True, eq=False):
    """A reply, or a chunk of one. `tokens[start:end]` and `Tokens.join` keep every per-token field aligned."""

    ids: Ids
    """The token ids as sampled, including the token that ended the reply."""
    logprobs: Floats
    """Each token's logprob in the distribution sampled from. Greedy decoding reports those of temperature 1."""
    finish_reason: str
    """`stop` or `length` if the reply ends here, and empty if more of it follows."""
    spans: list[Span]
    """`(start, end, version)` for each range of `ids` that one version of the weights sampled."""
    arrays: dict[str, NDArray[Any]] = {}
    """Further named arrays with a row for each token. They are delivered in `Experience.arrays`."""
    input_arrays: dict[str, NDArray[Any]] = {}
    """Named arrays with a row for each token that the model read to sample these, such as expert routes.

    The rows end with the token before the last of `ids`. They start at `Request.input_start` in a reply's first chunk,
    and where the chunk before ended in any other. They are delivered in `Experience.input_arrays`.
    """

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        """Return a range of the tokens. It has a `finish_reason` only if it reaches their end."""
        first, last, step = part.indices(len(self))
        if step != 1:
            raise ValueError("tokens cannot be sliced with a step")
        # Input arrays are counted from their end, since the first token also has the rows of the prompt.
        inputs = slice(first and first - len(self), last - len(self) or None) if first < last else slice(0)
        clipped = ((max(start, first) - first, min(end, last) - first, version) for start, end, version in self.spans)
        return Tokens(
            self.ids[part],
            self.logprobs[part],
            self.finish_reason if last == len(self) else "",
            [span for span in clipped if span[0] < span[1]],
            {name: array[part] for name, array in self.arrays.items()},
            {name: array[inputs] for name, array in self.input_arrays.items()},
        )

    @staticmethod
    def join(chunks: "Sequence[Tokens]") -> "Tokens":
        """Join chunks into one. The last gives the `finish_reason`.

        Args:
            chunks: One or more consecutive chunks, all with the same arrays.
        """
        if len(chunks) == 1:
            return chunks[0]
        names, input_names = chunks[0].arrays.keys(), chunks[0].input_arrays.keys()
        spans: list[Span] = []
        offset = 0
        for chunk in chunks:
            if differing := (chunk.arrays.keys() ^ names) | (chunk.input_arrays.keys() ^ input_names):
                raise RollstreamError(f"only some chunks of a reply have the array {min(differing)!r}")
            for start, end, version in chunk.spans:
                continues = spans and spans[-1][1:] == (offset + start, version)
                spans.append((spans.pop()[0] if continues else offset + start, offset + end, version))
            offset += len(chunk)
        return Tokens(
            np.concatenate([chunk.ids for chunk in chunks]),
            np.concatenate([chunk.logprobs for chunk in chunks]),
            chunks[-1].finish_reason,
            spans,
            {name: np.concatenate([chunk.arrays[name] for chunk in chunks]) for name in names},
            {name: np.concatenate([chunk.input_arrays[name] for chunk in chunks]) for name in input_names},
        )


class Scores(NamedTuple):
    """What a model says of each token of a sequence but the first, at temperature 1, given the tokens before it."""

    logprobs: Floats
    """The logprob of the token that is there."""
    top_ids: Ids
    """The `k` likeliest tokens for its place, likeliest first, as `[tokens - 1, k]`."""
    top_logprobs: Floats
    """Their logprobs."""
