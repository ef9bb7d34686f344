"""Fixtures for tests that script what each sample does, through staged_workflow.py."""

import shutil
from pathlib import Path

import pytest

from rollstream.wire import Task


class Stage:
    """A test's side of staged_workflow.py: it makes the tasks, reads what they did, and releases those that wait."""

    workflow = "staged_workflow.py:act"

    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("staged_workflow.py"), folder)

    def tasks(self, *plans, n=1, prefix="t", **data):
        """Make a task for each plan. A plan is an action such as "wait" or "raise", or a list with one per sample."""
        return [
            Task(id=f"{prefix}{i}", prompt=f"question {i}", n=n, data={"at": str(self.folder), "do": plan} | data)
            for i, plan in enumerate(plans)
        ]

    def events(self, task, sample=0):
        """List the "start" and "end" events of one sample, over all its attempts."""
        log = self.folder / f"{task}.{sample}"
        return log.read_text().split()[::2] if log.exists() else []

    def pid(self, task, sample=0):
        """Return the id of the process in which a sample first started."""
        return int((self.folder / f"{task}.{sample}").read_text().split()[1])

    def open(self):
        """Let the samples whose plan is "wait" or "deaf" go on."""
        (self.folder / "open").touch()


@pytest.fixture
def stage(tmp_path):
    made = Stage(tmp_path)
    yield made
    made.open()


@pytest.fixture
def staged(rig, stage):
    """Return a function that starts a rig with the staged workflow."""
    return lambda **config: rig(workflow=stage.workflow, **config)
