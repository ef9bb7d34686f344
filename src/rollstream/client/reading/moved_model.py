"""Keeps the processor that delivered experiences name in step with the place of the run's model."""

import asyncio
import os
from collections.abc import Sequence

import msgspec

from rollstream.config.engine import EngineConfig
from rollstream.rendering.images import processor_spec
from rollstream.store import Store
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.wire import Group


async def follow_moved_model(store: Store, groups: Sequence[Group]) -> None:
    """Name the model's present folder in each experience that names another, if this machine has that folder.

    A run has one model, so another folder is where that was before a move, or where it is on a runner's machine.
    """
    named = [
        one for group in groups for one in group.experiences if one.processor and os.path.isabs(one.processor.name)
    ]
    if not named or not (saved := await Checkpoint(store.client, None, "config").read_hash()):
        return
    folder = processor_spec(EngineConfig.model_construct(**saved["engine"])).name
    if os.path.isabs(folder) and await asyncio.to_thread(os.path.isdir, folder):
        for experience in named:
            experience.processor = experience.processor and msgspec.structs.replace(experience.processor, name=folder)
