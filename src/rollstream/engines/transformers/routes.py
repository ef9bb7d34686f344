"""Records the experts that each token is routed to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.engines.common import route_dtype
from rollstream.errors import InputError
from rollstream.util.experts import moe_layers


class RouteRecorder:
    """Reads the routes of a model's forward passes."""

    def __init__(self, model: Any) -> None:
        """Raises InputError unless a forward pass of the model gives one route for each token in each layer."""
        self._layers = moe_layers(model)
        self._dtype = route_dtype(max(layer.num_experts for layer in self._layers))
        self._seen: list[list[Tensor]] = []
        ids = torch.zeros((1, 3), dtype=torch.long, device=model.device)
        with torch.inference_mode(), self.recording():
            model(input_ids=ids, use_cache=False)
        for layer, seen in zip(self._layers, self._seen, strict=True):
            if len(seen) != 1 or seen[0].shape != (ids.numel(), self._seen[0][0].shape[1]):
                raise InputError(
                    f"the routes of {layer} cannot be read: its experts do not run once for each token, with the same "
                    "top_k as in the other layers"
                )

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the one forward pass of the block."""
        self._seen = [[] for _ in self._layers]
        with ExitStack() as hooks:
            for layer, seen in zip(self._layers, self._seen, strict=True):
                hooks.enter_context(layer.on_route(seen.append))
            yield

    def take(self, rows: int) -> NDArray[Any]:
        """Return the routes of the recorded pass, which had this many rows, as `[rows, tokens, layers, top_k]`."""
        routes, self._seen = torch.stack([routes for (routes,) in self._seen], 1), []
        return np.asarray(routes.unflatten(0, (rows, -1)).cpu().numpy(), self._dtype)
