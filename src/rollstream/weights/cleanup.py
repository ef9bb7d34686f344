"""Removes, as a run starts, the weights that were being published or loaded when a process was killed."""

import asyncio
from pathlib import Path

from rollstream.store import Store
from rollstream.weights.transports.folder import FolderTransport
from rollstream.weights.transports.leftovers import sweep_temporary


async def remove_unannounced(store: Store, folder: Path) -> None:
    """Remove the drafts, temporary folders and whole publications that no live process will ever announce."""
    transport = FolderTransport(folder / "weights")
    # The writers are looked up first, since one that is still alive may announce its weights after Redis is read.
    abandoned = transport.abandoned()
    announced = {publication.name for publication, _ in (await store.weights.view()).kept}
    await asyncio.to_thread(transport.prune, abandoned - announced, announced)
    await asyncio.to_thread(sweep_temporary)
