"""Turns the expert routes that vLLM gives at a request's end into a reply's input array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.common import route_dtype
from rollstream.engines.protocol import Request
from rollstream.errors import PermanentError

NO_CHUNKS = "vLLM gives routes only at a request's end, so with engine.routed_experts a reply is one chunk"


@dataclass(frozen=True)
class RouteLayout:
    """Where the routes are in vLLM's array, which also has an entry, of zeros, for each dense layer."""

    layers: list[int]
    """The indices of the layers that have experts."""
    experts: int
    top_k: int

    @classmethod
    async def of(cls, llm: Any) -> "RouteLayout":
        layers = sorted({layer for found in await llm.collective_rpc("expert_layers") for layer in found})
        return cls(layers, llm.model_config.get_num_experts(), llm.model_config.get_num_experts_per_tok())

    def rows(self, request: Request, sampled: int, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Return the routes of a reply of `sampled` tokens, given those of the vLLM requests that made it, in order.

        Raises PermanentError unless they are a route for each token that the model read, in each layer with experts.
        """
        count = len(request.prompt) - request.input_start + sampled - 1
        given = np.concatenate(parts) if parts else np.empty((0, 0, 0))
        if given.ndim != 3 or given.shape[::2] != (count, self.top_k) or given.shape[1] <= self.layers[-1]:
            raise PermanentError(
                f"vLLM gave routes of shape {given.shape}, where {count} tokens went to {self.top_k} experts in each "
                f"of the layers {self.layers}"
            )
        routes = given[:, self.layers]
        ordered = np.sort(routes)
        if ordered.min() < 0 or ordered.max() >= self.experts or (ordered[..., 1:] == ordered[..., :-1]).any():
            raise PermanentError(f"vLLM gave routes that are not {self.top_k} different experts out of {self.experts}")
        if np.count_nonzero(given) != np.count_nonzero(routes):
            raise PermanentError(f"vLLM gave routes for other layers than {self.layers}, which have the experts")
        return routes.astype(route_dtype(self.experts), order="C")
