import shutil
from pathlib import Path

import pytest

from rollstream.wire import Task


class Stage:
    """The other side of staged_workflow.py: makes its tasks, reads what they did, and lets those that wait go on."""

    workflow = "staged_workflow.py:act"

    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("staged_workflow.py"), folder)

    def tasks(self, *plans, n=1, prefix="t", **data):
        return [
            Task(id=f"{prefix}{i}", prompt=f"question {i}", n=n, data={"at": str(self.folder), "do": plan} | data)
            for i, plan in enumerate(plans)
        ]

    def events(self, task, sample=0):
        log = self.folder / f"{task}.{sample}"
        return log.read_text().split()[::2] if log.exists() else []

    def pid(self, task, sample=0):
        return int((self.folder / f"{task}.{sample}").read_text().split()[1])

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture
def stage(tmp_path):
    made = Stage(tmp_path)
    yield made
    made.open()


@pytest.fixture
def staged(rig, stage):
    return lambda **config: rig(workflow=stage.workflow, **config)
