"""Runs that are stored as the embedded server would leave them, and ways to damage their files."""

import asyncio
import hashlib
import shutil
from contextlib import asynccontextmanager

from rollstream.cli.handlers.export import export_run
from rollstream.client.connect import open_store
from rollstream.client.export.groups import Omissions
from rollstream.client.export.rows import Selection
from rollstream.config import load_config
from rollstream.stack.embedded import server_command
from rollstream.store.log.archive import Archive
from tests.support.command import read_jsonl, write_config, write_jsonl
from tests.support.rig import Rig
from tests.support.servers import RedisServer
from tests.support.waiting import eventually


class StoredRun:
    """A run in `folder`, whose services `up` starts on this event loop, with no Ray."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "run.yaml"
        self.config = load_config(self.path)
        self.dir = self.config.dir

    @classmethod
    def new(cls, folder, rows=0, **settings):
        if rows:
            write_jsonl(folder / "tasks.jsonl", [{"id": f"t{row}", "prompt": f"question {row}"} for row in range(rows)])
        write_config(folder, dir="run", sampling={"max_tokens": 8}, scheduler={"leader_ttl": 0.5}, **settings)
        return cls(folder)

    def copy(self, folder):
        shutil.copytree(self.folder, folder)
        return StoredRun(folder)

    @asynccontextmanager
    async def up(self, *overrides):
        """Resume the run as a stack does, and yield its `Rig`. The server is killed at the end."""
        server = RedisServer(durable=True)
        server._command = server_command(self.dir / "redis", server.folder / "redis.sock")
        with server:
            config = load_config(self.path, [f"redis={server.url}", *overrides])
            store = await open_store(server.url, config.name, 60, config, owns_folder=True)
            await store.batches.end_of_data(False)
            await store.close()
            rig = await Rig(config).start()
            try:
                yield rig
                await rig.history.flush(60)
            finally:
                await rig.stop()

    async def finish(self, *overrides):
        """Resume the run until its feeder and its tasks are done, and return its ledger."""
        async with self.up(*overrides) as rig:
            await asyncio.wait_for(asyncio.shield(rig.services["feeder"]), 120)
            return await drained(rig)

    async def exported(self, skip_damaged=False):
        """Return the sorted ids of the tasks in an export, and what it left out."""
        omitted, out = Omissions(Archive(self.dir), skip_damaged), self.folder / "out.jsonl"
        await export_run(self.config, out, Selection(), omitted)
        return sorted(row["task_id"] for row in read_jsonl(out) if row["sample"] == 0), omitted

    def files_with_groups(self):
        return [segment for segment in Archive(self.dir).segments() if segment.stored]

    def redis_file(self, pattern):
        (path,) = (self.dir / "redis/appendonlydir").glob(pattern)
        return path

    def contents(self):
        """Return a digest of every file in the run's folder, by its path there."""
        files = (path for path in self.dir.rglob("*") if path.is_file())
        return {path.relative_to(self.dir): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


async def drained(rig):
    """Wait until no task is pending, and return the ledger."""

    async def done():
        ledger = await rig.store.ledger()
        assert ledger.submitted == ledger.pending + sum(ledger.outcomes.values())
        return not ledger.pending

    await eventually(done)
    return await rig.store.ledger()


def flip(path, byte, bit=1):
    data = bytearray(path.read_bytes())
    data[byte] ^= bit
    path.write_bytes(data)


def flip_in_group(segment, outcome):
    (payload,) = (payload for _, payload in segment.payloads([outcome]))
    flip(segment.path, segment.path.read_bytes().index(payload) + len(payload) // 2)


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])
