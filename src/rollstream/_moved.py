"""Keeps the import paths of earlier releases working for public names whose modules have moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED: dict[str, tuple[str, tuple[str, ...]]] = {
    "rollstream.client.weights": ("rollstream.weights.publisher", ("Delivery",)),
    "rollstream.engines.vllm_worker": ("rollstream.engines.vllm.worker", ("EXTENSION", "Extension")),
    "rollstream.metrics": ("rollstream.monitoring", ()),
    "rollstream.metrics.scores": ("rollstream.monitoring.scores", ("Evaluation", "Score")),
    "rollstream.pipeline.advantages": ("rollstream.pipeline.operators.advantages", ("dr_grpo", "grpo", "rloo")),
    "rollstream.producers.files": ("rollstream.producers.sources.reader", ("read_tasks",)),
    "rollstream.producers.selectors": (
        "rollstream.producers.curriculum.selectors",
        ("Difficulty", "EasyToHard", "Random", "Sequential", "Shuffle"),
    ),
    "rollstream.workflows.tool_calls": ("rollstream.rendering.tool_calls", ("ToolCall",)),
}
"""Each released module path, with the module that now has its public names, and those names."""


class MovedModuleFinder:
    """An import hook that builds each module of `MOVED` from its successor."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A moved module may be the parent of another, so each is created as a package.
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to create a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        successor, names = MOVED[module.__name__]
        vars(module).update({name: getattr(import_module(successor), name) for name in names})


def install() -> None:
    """Add the import hook. It comes last, so a real module at one of these paths would win."""
    sys.meta_path.append(MovedModuleFinder())
