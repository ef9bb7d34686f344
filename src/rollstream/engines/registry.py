"""Builds the engine that a config names, and imports only that one."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from rollstream.config.engine import EngineConfig
from rollstream.engines.common import check_model
from rollstream.engines.plugin import PluginEngine, load_engine_class
from rollstream.engines.protocol import Engine
from rollstream.errors import InputError

# Each kind's module, class and required packages. The rollstream extra of the same name installs those packages.
_KINDS = {
    "vllm": ("rollstream.engines.vllm.engine", "VllmEngine", ["vllm"]),
    "transformers": ("rollstream.engines.transformers.engine", "TransformersEngine", ["torch", "transformers"]),
    "openai": ("rollstream.engines.openai.engine", "OpenAIEngine", ["transformers"]),
    "sim": ("rollstream.engines.sim", "SimEngine", []),
}


def resolve_kind(config: EngineConfig, has_gpu: bool) -> str:
    """Return the config's kind of engine, with `auto` resolved for this machine."""
    if config.kind != "auto":
        return config.kind
    return "vllm" if has_gpu and find_spec("vllm") else "transformers"


def check_engine(config: EngineConfig, base: Path = Path()) -> None:
    """Raise InputError for any problem that shows quickly on the engine's machine, without loading the model.

    `base` is the folder that a user's own engine is looked for in.
    """
    if config.is_plugin:
        load_engine_class(config.kind, base)
    elif config.kind == "sim":
        make_engine(config)
    else:
        _require_packages(resolve_kind(config, has_gpu=False))
    if config.tokenizer and not find_spec("transformers"):
        raise InputError("engine.tokenizer needs transformers: install rollstream with its [transformers] extra")
    check_model(config)
    if config.kind == "openai" and config.url:
        from rollstream.engines.openai.server import check_reachable

        check_reachable(config.url)


def _require_packages(kind: str) -> None:
    for package in _KINDS[kind][2]:
        if not find_spec(package):
            raise InputError(f"the {kind} engine needs {package}: install rollstream with its [{kind}] extra")


def make_engine(config: EngineConfig, has_gpu: bool = False, base: Path = Path()) -> Engine:
    if config.is_plugin:
        return PluginEngine(config, base)
    _require_packages(kind := resolve_kind(config, has_gpu))
    module, name, _ = _KINDS[kind]
    engine: Engine = getattr(import_module(module), name)(config)
    return engine
