"""Finds what is wrong with a run's inputs before any process is started for it."""

from rollstream.config import Config
from rollstream.engines.kinds import check_engine
from rollstream.producers.feeder import check_tasks
from rollstream.workflows.program import Program


def preflight(config: Config) -> None:
    check_tasks(config)
    # On another cluster, the user's code may need packages that only its nodes have. Runners check it there.
    if config.ray == "local":
        Program(config)
        for engine in config.engines.values():
            check_engine(engine)
