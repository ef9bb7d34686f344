"""The docs and the shipped configs keep in step with the code."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

from rollstream.config import Config, load_config
from rollstream.monitoring.prometheus import exposition
from rollstream.monitoring.status import status

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = [
    path
    for folder in ("src", "examples", "docker", "benchmarks")
    for path in sorted((ROOT / folder).rglob("*.y*ml"))
    if "compose" not in path.name
]


def test_the_config_and_command_references_are_what_the_code_says():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, f"docs/{name} is out of date: run `make docs`"


def with_its_variables(text, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, "1")
    return text


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_shipped_config_loads_and_its_own_code_is_there(path, monkeypatch):
    text = with_its_variables(path.read_text("utf-8"), monkeypatch)
    config = load_config(path)
    settings = str(yaml.safe_load(text))
    assert [file for file in re.findall(r"([\w./-]+\.py):\w", settings) if not (config.base / file).is_file()] == []


def test_the_settings_in_the_docs_load(monkeypatch):
    loaded = 0
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"^```yaml\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
            settings = yaml.safe_load(with_its_variables(block, monkeypatch))
            if isinstance(settings, dict) and settings.keys() & Config.model_fields.keys():
                try:
                    load_config({"engine": {"kind": "sim"}} | settings)
                except ValueError as error:
                    pytest.fail(f"{page.name}: {error}\n{block}")
                loaded += 1
    assert loaded and CONFIGS


async def test_the_docs_list_exactly_the_prometheus_metrics(open_store):
    served = re.findall(
        r"^# TYPE rollstream_(\w+)", exposition(await status(await open_store())).decode(), re.MULTILINE
    )
    table = (ROOT / "docs" / "monitoring.md").read_text("utf-8").partition("| Metric |")[2].partition("\n\n")[0]
    assert sorted(served) == sorted(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))))
