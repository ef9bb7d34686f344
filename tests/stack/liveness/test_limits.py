"""What each service may do without being taken for frozen, and who answers its probes."""

from pathlib import Path

from rollstream.stack.liveness import limits, probe
from rollstream.stack.liveness.service import probe_socket


def test_only_a_pipeline_may_block_for_as_long_as_its_slowest_reward(make_config):
    reward = [
        {"use": "math", "where": "pipeline", "timeout": 400},
        {"use": "math", "name": "elsewhere", "where": "scorer", "timeout": 900},
    ]
    config = make_config(reward=reward, scheduler={"heartbeat": 2})
    pipeline, gateway = (limits.of_service(config, role, Path()) for role in ("pipeline", "gateway"))
    assert (pipeline.stopped, pipeline.asleep, pipeline.computing) == (2, 410, 410)
    assert (gateway.stopped, gateway.asleep, gateway.computing) == (2, 2, 10)


def test_a_second_command_in_a_container_leaves_the_services_socket_alone(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("p") / "probe"
    with probe.listen(path):
        monkeypatch.setenv(probe.VARIABLE, str(path))
        assert probe_socket() is None
    monkeypatch.setenv(probe.VARIABLE, str(path))
    assert probe_socket() == path
