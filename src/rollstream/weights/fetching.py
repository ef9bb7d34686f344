"""Turns a publication into the folder that an engine loads: it fetches it, applies deltas, and fills in the rest."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, UnavailableError
from rollstream.weights.architecture import Architecture
from rollstream.weights.checkpoint import headers_in, shapes_in, tensors_of, write_index, write_shards
from rollstream.weights.checks import check_reloadable, left_out, misfits
from rollstream.weights.delta import apply_deltas
from rollstream.weights.layout import own_checkpoint
from rollstream.weights.sources.full import write_full
from rollstream.weights.transports.leftovers import temporary_folder
from rollstream.weights.transports.registry import Transports
from rollstream.wire.journal import Published
from rollstream.wire.weights import Layout


@dataclass
class Fetched:
    """A publication's files on the engine's node, which last until `files` is closed."""

    name: str
    published: Path = Path()
    """The checkpoint as the trainer wrote it, to which the next delta applies."""
    folder: Path = Path()
    """The folder for the engine to load."""
    files: ExitStack = field(default_factory=ExitStack)


def fetch(
    chain: Sequence[Published],
    loaded: Fetched | None,
    transports: Transports,
    config: EngineConfig,
    layout: Layout | None,
) -> Fetched:
    """Fetch and check the last publication of a chain. If the engine has `loaded` an earlier one, start from that."""
    publication, names = chain[-1], [each.name for each in chain]
    if not publication.transport:
        return Fetched(publication.name)
    with ExitStack() as files:

        def fetched(each: Published, until: ExitStack) -> Path:
            assert each.transport
            return until.enter_context(transports.get(each.transport).fetching(each.name))

        def new_folder() -> Path:
            # A server sees the run's folder, and not this node's temporary one.
            shared = transports.folder if config.url and publication.transport == "folder" else None
            return files.enter_context(temporary_folder(transports.run_id, shared and shared / "weights"))

        if publication.kind != "delta":
            published = fetched(publication, files)
        else:
            with ExitStack() as inputs:
                if loaded and loaded.name in names[:-1]:
                    base, deltas = loaded.published, chain[names.index(loaded.name) + 1 :]
                elif chain[0].kind == "full":
                    base, deltas = fetched(chain[0], inputs), chain[1:]
                else:
                    raise UnavailableError(f"version {chain[0].version} is a delta, and its base is gone")
                apply_deltas(base, [fetched(delta, inputs) for delta in deltas], published := new_folder())
        folder, shapes = published, shapes_in(published)
        if layout and publication.kind != "adapter":
            check_reloadable(layout)
            if misfits(shapes, layout):
                # Release 0.1.0 stored weights under transformers' default names. Any other misfit is refused here.
                write_full(published, layout, Architecture(config.model, config.args), folder := new_folder())
            if missing := left_out(shapes_in(folder), layout):
                _complete(folder, missing, config, folder := new_folder())
        return Fetched(publication.name, published, folder, files.pop_all())


def _complete(published: Path, missing: list[str], config: EngineConfig, folder: Path) -> None:
    """Make `folder` a whole checkpoint: links to the published files, and the model's own `missing` tensors.

    Otherwise those would be whatever each engine had last, or nothing after a sleep that discards the weights.
    """
    if not (own := own_checkpoint(config)):
        raise InputError(f"these weights lack {missing[0]}, and the engine's node has no safetensors of {config.model}")
    files = {name: each.path.name for name, each in headers_in(published).items()}
    for file in set(files.values()):
        (folder / file).symlink_to((published / file).absolute())
    write_index(folder, files | write_shards(tensors_of(own).items(missing), folder, "initial"))
