"""What an operator finds in the logs."""

import json
import logging

import pytest

from rollstream import Task
from rollstream.util import logs
from tests.support.rig import tasks


@pytest.fixture
def logged(capsys, monkeypatch):
    """Yield a function that reads what has been logged. The logger is put back afterwards."""
    logger = logging.getLogger("rollstream")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    yield lambda: capsys.readouterr().err
    logger.setLevel(logging.NOTSET)


async def test_failures_retries_and_deaths_are_logged_and_successes_are_not(rig, workflow, logged):
    logs.configure("all", "demo", "json")
    started = await rig(workflow=workflow, scheduler={"retries": 1})
    await started.roll([*tasks(20), Task(id="bad", prompt="?", data={"fail": "no sandbox"})], batch_id="b")
    await started.history.flush(timeout=60)
    records = [json.loads(line) for line in logged().splitlines()]
    of_tasks = [record for record in records if "task" in record]

    assert len(records) < 15 and {(r["run"], r["batch"], r["task"]) for r in of_tasks} == {("demo", "b", "bad")}
    assert [(r["level"], r.get("attempt")) for r in of_tasks] == [
        ("warning", 1),
        ("info", 2),
        ("warning", 2),
        ("error", None),
    ]
    assert "no sandbox" in of_tasks[-1]["message"] and "obedient.py" in of_tasks[0]["traceback"]


@pytest.mark.parametrize("format", ["text", "json"])
def test_untrusted_text_gives_away_no_password_and_forges_no_record(logged, format):
    logs.configure("runner-0.1", "demo", format, "warning")
    log = logging.getLogger("rollstream.test")
    log.info("too slight to be written")
    try:
        raise ValueError("redis://user:secret@127.0.0.1 \x1b[2J\n2026-01-01 ERROR forged")
    except ValueError as error:
        log.exception("failed: %s", error, extra=logs.about("b\n", "t\x1b", 2))
    text = logged()

    assert "secret" not in text and "\x1b" not in text and "Traceback" in text
    (record,) = [line for line in text.splitlines() if not line.startswith(" ")]
    assert (r"demo/runner-0.1 batch='b\n' task='t\x1b' attempt=2: " if format == "text" else '"attempt": 2') in record


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{}@localhost",
        "redis://{}@localhost:6379",
        "unix:///run/redis.sock?db=1&password={}",
        "http://localhost:8000/v1?api_key={}&model=m",
        "http://localhost/rows?limit=5&access_token={}",
    ],
)
def test_a_secret_is_hidden_wherever_a_url_holds_it(url):
    assert logs.redact(f"at {url.format('hush')} today") == f"at {url.format('***')} today"
