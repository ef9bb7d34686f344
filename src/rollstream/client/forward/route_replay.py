"""Routing replay: makes a transformers mixture of experts run the experts that the engine ran.

Every family's router picks experts, and any groups of them, with `torch.topk`, and derives their weights from what that
returns. Replay changes only the outcome of those calls, so the weights and their gradients are the family's own. It
then checks the indexes that the experts are called with, which refuses a router that picks in any other way.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.errors import InputError
from rollstream.util.experts import MoeLayer, moe_layers
from rollstream.wire.experience import ROUTED_EXPERTS

_IN_FORCE: "WeakKeyDictionary[nn.Module, list[_RouteReplay]]" = WeakKeyDictionary()
"""The replays that are applied to a model, by its first experts. Only the last acts.

There are several when the backward pass of one batch runs within the block of another.
"""


@contextmanager
def replay_routes(model: Any, batch: Mapping[str, Any]) -> Iterator[None]:
    """Make a mixture of experts use the engine's [routes](experts.md), in the forward passes of a `with` block.

    The experts' weights come from the model's own router, so gradients reach it. Each sequence's last token and the
    padding have no route, and keep the router's choice.

    Args:
        model: A transformers model, which may be wrapped by DDP, FSDP or PEFT. Call it on the whole of
            `batch["input_ids"]`. The backward pass may follow the block, except under a gradient checkpointing other
            than transformers' own.
        batch: A padded or packed batch of a run with `engine.routed_experts`.

    Raises:
        InputError: The batch has no routes or those of another model, the model is called on other tokens, or its
            routers cannot be made to follow.
    """
    replay = _RouteReplay(model, batch)
    with replay.applied(), replay.watching_passes():
        yield
    replay.check_all_ran()


class _RouteReplay:
    """One batch's routes for one model."""

    def __init__(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        self._model, self._layers = model, moe_layers(model)
        self._routes, self._has_route = _read_routes(batch, self._layers)
        self._input_ids = torch.as_tensor(batch["input_ids"])
        self._stack = _IN_FORCE.setdefault(self._layers[0].experts, [])
        self._checked: set[str] = set()
        """The names of the layers whose experts were seen to follow the routes."""
        self._backward_passes: set[int] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make the routers follow the routes for the length of the block."""
        with ExitStack() as exits:
            for index, layer in enumerate(self._layers) if self not in self._stack else ():
                self._hook(exits, layer, self._routes[:, index])
            self._stack.append(self)
            exits.callback(self._stack.pop)
            yield

    def _hook(self, exits: ExitStack, layer: MoeLayer, routes: Tensor) -> None:
        routing = exits.enter_context(ExitStack())

        def before(*_: object) -> None:
            if self._stack[-1] is self:
                routing.enter_context(_ForcedTopK(routes, self._has_route, layer.num_experts))

        # Where a decoder layer holds the experts itself, its attention may call `topk` too, and checkpointing
        # recomputes it without its hooks.
        scope: Any = layer.block
        if isinstance(scope, GradientCheckpointingLayer):
            scope = getattr(scope, "router", scope)
        exits.enter_context(scope.register_forward_pre_hook(before))
        exits.enter_context(scope.register_forward_hook(lambda *_: routing.close(), always_call=True))
        exits.enter_context(layer.on_route(partial(self._check_route, layer, routes)))

    def _check_route(self, layer: MoeLayer, routes: Tensor, chosen: Tensor) -> None:
        if self._stack[-1] is not self:
            return
        if chosen.shape != routes.shape:
            raise InputError(
                f"{layer} routes {len(chosen)} tokens to {chosen.shape[1]} experts each, and the batch has "
                f"{len(routes)} tokens with {routes.shape[1]} each: call the model that sampled them on the whole of "
                'batch["input_ids"]'
            )
        differs = (chosen.sort().values != routes.to(chosen)).any(-1)
        if (differs & self._has_route.to(chosen.device)).any():
            raise InputError(
                f"routes cannot be replayed in {layer}: its router does not pick its experts with torch.topk, or the "
                "routes are of another model"
            )
        self._checked.add(layer.name)

    def check_all_ran(self) -> None:
        for layer in self._layers:
            if layer.name not in self._checked:
                raise InputError(
                    f"no routes were replayed in {layer}: the block did not call the model, or a fused kernel or "
                    "torch.compile runs the layer without its hooks"
                )

    @contextmanager
    def watching_passes(self) -> Iterator[None]:
        """Check the tokens of the block's forward passes, and tie the routes to what their backward recomputes."""
        with ExitStack() as exits:
            for module in self._model.modules():
                if isinstance(module, PreTrainedModel):
                    exits.enter_context(module.register_forward_hook(self._after_forward, with_kwargs=True))
                if checkpoint := vars(module).get(name := "_gradient_checkpointing_func"):
                    exits.callback(setattr, module, name, checkpoint)
                    setattr(module, name, partial(self._checkpoint, checkpoint))
            yield

    def _checkpoint(self, checkpoint: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Checkpoint a layer so that its recomputation replays these routes, whenever that is."""
        return checkpoint(self.applied()(forward) if self._stack[-1] is self else forward, *args, **kwargs)

    def _after_forward(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._stack[-1] is not self:
            return
        ids = kwargs.get("input_ids")
        if ids is not None and not torch.equal(ids, self._input_ids.to(ids)):
            raise InputError(
                'routes cannot be replayed, since the model was called on other ids than batch["input_ids"]'
            )
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.register_hook(self._before_backward)

    def _before_backward(self, _: Tensor) -> None:
        """Refuse, until this backward pass ends, a recomputation that `_checkpoint` has not tied to its routes."""
        backward = torch._C._current_graph_task_id()
        if self._stack[-1:] == [self] or backward in self._backward_passes:
            return
        self._backward_passes.add(backward)
        hooks, depth = ExitStack(), len(self._stack)

        def refuse(*_: object) -> None:
            if torch._C._current_graph_task_id() == -1:
                hooks.close()  # The backward pass failed, and so never ran its callbacks.
            elif len(self._stack) == depth:
                raise InputError(
                    "gradient checkpointing recomputes a layer outside the replay of its routes: call backward() "
                    "inside the `with rs.replay_routes` block"
                )

        for layer in self._layers:
            hooks.enter_context(layer.experts.register_forward_pre_hook(refuse))
        torch.autograd.Variable._execution_engine.queue_callback(hooks.close)


class _ForcedTopK(TorchFunctionMode):
    """Makes a top-k over each token's experts, or over its groups of experts, include those of its route."""

    def __init__(self, routes: Tensor, has_route: Tensor, num_experts: int) -> None:
        super().__init__()
        self._routes, self._has_route, self._num_experts = routes, has_route, num_experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        tokens, choices = len(self._routes), input.shape[-1]
        over_last = largest and dim in (-1, input.ndim - 1)
        if not over_last or input.numel() != tokens * choices or self._num_experts % choices:
            return input.topk(k, dim, largest, sorted)
        # A group is a range of experts. Some families zero the weights of the experts in a group that is not picked.
        wanted = self._routes.to(input.device, torch.long) // (self._num_experts // choices)
        forced = torch.zeros((tokens, choices), dtype=torch.bool, device=input.device).scatter_(1, wanted, True)
        forced &= self._has_route.to(input.device)[:, None]
        indices = input.detach().masked_fill(forced.view(input.shape), torch.inf).topk(k).indices
        indices = indices.gather(-1, input.gather(-1, indices).argsort(dim=-1, descending=True, stable=True))
        return torch.return_types.topk((input.gather(-1, indices), indices))


def _read_routes(batch: Mapping[str, Any], layers: list[MoeLayer]) -> tuple[Tensor, Tensor]:
    """Return a batch's routes as `[tokens, layers, top_k]`, each in ascending order, and which tokens have one."""
    if ROUTED_EXPERTS not in batch:
        raise InputError(f"the batch has no {ROUTED_EXPERTS!r}: set `engine.routed_experts: true` for the run")
    routes, shape = torch.as_tensor(batch[ROUTED_EXPERTS]), tuple(batch["input_ids"].shape)
    if routes.shape[:-1] != (*shape, len(layers)) or routes.is_floating_point():
        raise InputError(
            f"the batch's {ROUTED_EXPERTS!r} are {routes.dtype} of shape {tuple(routes.shape)}. Its input_ids of shape "
            f"{shape} and the model's {len(layers)} layers with experts need integers of shape "
            f"({', '.join(map(str, shape))}, {len(layers)}, top_k)"
        )
    routes, has_route = routes.flatten(0, 1).sort().values, _has_route(batch).to(routes.device)
    if not routes.any() and "action_mask" in batch and not batch["action_mask"].any():
        has_route[:] = False  # This is the padding row of a rank that has run out of micro-batches.
    for layer, given in zip(layers, routes.unbind(1), strict=True):
        if int(given.min()) < 0 or int(given.max()) >= layer.num_experts:
            raise InputError(f"the batch's routes name an expert that is not among the {layer.num_experts} of {layer}")
        if (given[:, 1:] == given[:, :-1])[has_route].any():
            raise InputError(f"a route of the batch names one expert of {layer} twice, so no router has chosen it")
    return routes, has_route


def _has_route(batch: Mapping[str, Any]) -> Tensor:
    """Return for each token, flattened, whether the engine read it: whether another of its sequence follows."""
    if "cu_seqlens" in batch:
        ends = torch.as_tensor(batch["cu_seqlens"])[1:].long()
        return ends.new_ones(batch["input_ids"].shape[1], dtype=torch.bool).index_fill(0, ends - 1, False)
    if "attention_mask" not in batch:
        raise InputError("the batch has neither 'attention_mask' nor 'cu_seqlens', which say where its sequences end")
    mask = torch.as_tensor(batch["attention_mask"]).bool()
    return (mask & nn.functional.pad(mask[:, 1:], (0, 1))).flatten()
