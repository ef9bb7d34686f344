"""The package as a user gets it: installed outside the checkout, with the dependencies of this environment."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.command import read_jsonl

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RAY_", "GIT_"))}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "-q"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def call(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Commit a copy of the working tree, so that what is tested is what a user would clone."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        call("git", *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Build the wheel from the source distribution, as a release does."""
    out = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", out, repository, cwd=out)
    return next(out.glob("*.whl"))


def test_the_wheel_carries_every_file_of_the_package(wheel, repository):
    source = repository / "src"
    walk = os.walk(source / "rollstream", followlinks=True)
    wanted = {str(Path(folder, name).relative_to(source)) for folder, _, names in walk for name in names}
    with zipfile.ZipFile(wheel) as archive:
        carried = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert carried == wanted
    assert {"rollstream/scheduler/service.py", "rollstream/store/lua/lib/base.lua"} <= carried


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs_from_a_folder_with_its_own_scheduler_and_pipeline(origin, request, repository, tmp_path):
    venv, project = tmp_path / "venv", tmp_path / "project"
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": venv}))
    # Python reads no .pth files in a folder that a .pth file names, so an editable install there stays hidden.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    source = request.getfixturevalue("wheel") if origin == "wheel" else f"git+file://{repository}"
    call(*PIP, "--python", venv / "bin/python", "install", *OFFLINE, "--ignore-installed", source, cwd=tmp_path)
    project.mkdir()
    (project / "scheduler.py").write_text("REWARD = 0.25\n")
    (project / "pipeline.py").write_text(
        "import rollstream, scheduler\n"
        "def grade(response, task):\n"
        f"    assert rollstream.__file__.startswith({str(packages)!r}), rollstream.__file__\n"
        "    return scheduler.REWARD\n"
    )
    command = [venv / "bin/rollstream"] if origin == "wheel" else [venv / "bin/python", "-m", "rollstream"]

    call(*command, "init", cwd=project)
    call(*command, "run", "run.yaml", "engine.kind=sim", "reward=pipeline:grade", cwd=project)
    call(*command, "export", "run.yaml", "out.jsonl", cwd=project)

    rows, count = read_jsonl(project / "out.jsonl"), len(read_jsonl(project / "tasks.jsonl"))
    assert len({(row["task_id"], row["sample"]) for row in rows}) == len(rows) == 4 * count > 0
    assert {row["reward"] for row in rows} == {0.25}
