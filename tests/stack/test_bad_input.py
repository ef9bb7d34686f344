"""Each mistake gets one message that names it, a status that is not 0, and no process left behind."""

import subprocess
import sys

import psutil
import pytest

from tests.support.command import rollstream, write_config, write_jsonl

pytestmark = pytest.mark.slow


def refused(folder, *words, expect=2):
    stderr = rollstream(*words, expect=expect, cwd=folder).stderr
    left = [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]
    (message,) = [line for line in stderr.splitlines() if line.startswith("error: ")]
    assert "Traceback" not in stderr and not left
    return message


@pytest.fixture
def config(tmp_path):
    write_jsonl(tmp_path / "tasks.jsonl", [{"question": "2+2?", "answer": "4"}])
    (tmp_path / "broken.jsonl").write_text('{"question": "fine"}\n{"question": "cut\n')
    (tmp_path / "flow.py").write_text("import no_such_package\n")
    return write_config(tmp_path, tasks={"path": "tasks.jsonl"})


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("sampling.max_token=5", ["sampling", "did you mean 'max_tokens'"]),
        ("tasks.path=gone.jsonl", ["gone.jsonl"]),
        ("tasks.path=broken.jsonl", ["broken.jsonl", "line 2"]),
        ("workflow=flow.py:solve", ["no_such_package", "flow.py, line 1"]),
        ("engine={kind: transformers, model: ./no-model}", ["no-model"]),
        ("name=../up", ["name"]),
    ],
)
def test_what_can_be_known_at_once_is_said_before_anything_starts(tmp_path, config, override, said):
    message = refused(tmp_path, "run", config, override)
    assert all(part in message for part in said), message
    assert not (tmp_path / "runs").exists()


def test_an_unreachable_redis(tmp_path, config):
    assert "none.sock" in refused(tmp_path, "run", config, f"redis=unix://{tmp_path}/none.sock", expect=1)


def test_an_engine_whose_constructor_raises_shows_its_own_error(tmp_path, config, ray_address):
    message = refused(tmp_path, "run", config, f"ray={ray_address}", "engine.args.latency=-1", expect=1)
    assert "greater than or equal to 0" in message
    assert "1 delivered" in rollstream("run", config, f"ray={ray_address}").stdout


def test_init_overwrites_nothing_and_debug_runs_what_it_wrote(tmp_path):
    rollstream("init", tmp_path)
    assert "overwritten" in refused(tmp_path, "init")
    shown = rollstream("debug", "run.yaml", "engine={kind: sim, args: {replies: ['5']}}", cwd=tmp_path).stdout
    assert "reward 1.0" in shown and "trained" in shown


def test_importing_the_package_and_its_command_loads_nothing_heavy():
    code = "import sys, rollstream, rollstream.cli as c; c.build_app(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "torch", "numpy", "pydantic", "redis"} & set(loaded)
