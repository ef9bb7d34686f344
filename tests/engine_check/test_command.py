"""`rollstream check --engine` as a user runs it, with its own Redis, Ray and engine."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import rollstream as rs
from tests.support.command import in_background, rollstream, write_config
from tests.support.processes import alive
from tests.support.waiting import until


def engine_findings(*words, **options):
    report = json.loads(rollstream("check", *words, "--engine", "--json", **options).stdout)
    lists = [report[key] for key in ("passed", "not_checked", "warnings", "errors")]
    return [finding for findings in lists for finding in findings if finding["subject"] == "engine"]


def results(findings):
    return [(finding["kind"], finding["status"]) for finding in findings]


def test_the_sim_engine_is_not_checked(tmp_path):
    assert results(engine_findings(write_config(tmp_path))) == [("engine", "not_checked")]


@pytest.mark.system
def test_an_engine_that_does_not_start_is_an_error_with_its_log(tiny_model, tmp_path):
    config = write_config(tmp_path, engine={"kind": "transformers", "model": str(tiny_model), "max_length": 9999})
    done = rollstream("check", config, "--engine", expect=1)
    assert "it does not start" in done.stdout and "takes 512 tokens" in done.stdout
    assert "The engine's log ends with" in done.stderr and list(tmp_path.iterdir()) == [config]


@pytest.mark.system
def test_sigterm_leaves_no_process_or_file_and_nothing_in_the_runs_redis(tiny_model, tmp_path, own_redis):
    import redis

    (project := tmp_path / "project").mkdir()
    config = write_config(project, engine={"kind": "transformers", "model": str(tiny_model)}, redis=own_redis.url)
    with in_background("check", config, "--engine", log=tmp_path / "log") as command:
        until(lambda: list(project.glob(".rollstream-check-*/logs/engine-*.log")), 120)
        started = psutil.Process(command.pid).children(recursive=True)
        command.terminate()
    assert command.returncode == -signal.SIGTERM
    assert started and not alive(started) and list(project.iterdir()) == [config]
    with redis.Redis.from_url(own_redis.url) as client:
        assert not client.keys()


@pytest.mark.vllm
def test_vllm_passes_and_fails_without_the_repair_of_the_tied_head(tiny_model, tmp_path):
    (project := tmp_path / "project").mkdir()
    engine = {"kind": "vllm", "model": str(tiny_model), "colocate": True, "args": {"dtype": "bfloat16"}}
    config = write_config(project, engine=engine, training={"max_staleness": 0, "weights": "delta", "transport": "ray"})
    started = [("engine", "ok"), ("logprobs", "ok")]
    assert results(engine_findings(config)) == [*started, ("weight_update", "ok"), ("weight_update", "ok")]

    copy = shutil.copytree(Path(rs.__file__).parent, tmp_path / "broken" / "rollstream")
    with open(copy / "engines" / "vllm" / "worker.py", "a") as worker:
        worker.write("\nassert repair_tied_head\nrepair_tied_head = lambda *_: None\n")
    findings = engine_findings(config, expect=1, env=os.environ | {"PYTHONPATH": str(copy.parent)})
    assert results(findings) == [*started, ("weight_update", "error")] and "stale or wrong" in findings[-1]["message"]
    assert list(project.iterdir()) == [config]
