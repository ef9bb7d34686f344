"""The docs and the shipped configs agree with the code."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

import rollstream as rs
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

# A package whose API is fully described, for the tests to break.
SMALL_API = {
    "__init__.py": "from rollstream.run import AsyncRun, Run\n",
    "run.py": '''
class Hidden: ...

class Run:
    """A run."""

    def __init__(self):
        self.name: str = "run"
        """The name."""

    def scale(self, runners: int) -> None:
        """Scale.

        Args:
            runners: How many.
        """

class AsyncRun:
    """The asyncio twin of `Run`."""

    async def scale(self, runners) -> None:
        """See `Run.scale`."""
''',
}


@pytest.fixture
def generator(monkeypatch):
    """The names in docs/generate.py, which finds its modules beside it as it does when it is run."""
    monkeypatch.syspath_prepend(ROOT / "docs")
    return runpy.run_path(str(ROOT / "docs" / "generate.py"))


def test_the_generated_pages_are_what_the_code_says(generator):
    for name in generator["PAGES"]:
        text = generator["page"](name)
        assert (ROOT / "docs" / name).read_text("utf-8") == text, f"docs/{name} is out of date: run `make docs`"


def test_the_python_reference_has_exactly_the_names_that_the_package_exports():
    # The generator reads the imports that type checkers see, and `rs.NAME` is looked up in a table beside them.
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = re.findall(r"^### `(\w+)", page, re.MULTILINE) + re.findall(
        r"^\| `(\w+)` \| The asyncio", page, re.MULTILINE
    )
    assert set(names) == {*rs.__all__, *rs._NEED_EXTRAS}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"""A run."""', "", "Run has no description"),
        ('"""The name."""', "", "Run.name has no description"),
        ('"""See `Run.scale`."""', "pass", "AsyncRun.scale has no description"),
        ('self.name: str = "run"', 'self.name, self._id = "run", 1', "Run.name has no description"),
        ("self.name: str", "self.name", "Run.name has no type annotation"),
        ("runners: int", "runners: int, *, wait: bool", "Run.scale does not describe its argument wait"),
        ("runners: How many.", "runners:", "Run.scale does not describe its argument runners"),
        ("runners: How many.", "count: How many.", "Run.scale describes an argument count that it does not have"),
        ("(self, runners)", "(self, count)", "AsyncRun.scale does not have the arguments of its blocking twin"),
        ("async def scale", "async def resize", "AsyncRun.resize is not in Run"),
        ("runners: int", "runners: Hidden", "uses the type Hidden, which is not exported"),
        ("AsyncRun, Run", "AsyncRun, Hidden, Run", "Hidden is exported and is not in TOPICS"),
    ],
)
def test_the_python_reference_is_not_written_for_an_api_that_is_not_fully_described(
    generator, tmp_path, old, new, problem
):
    def page(folder, files):
        (folder / "rollstream").mkdir(parents=True)
        for name, text in files.items():
            (folder / "rollstream" / name).write_text(text)
        return list(generator["api_page"](folder, {"Runs": "Run"}))

    assert "- `runners`: How many." in page(tmp_path / "whole", SMALL_API)
    with pytest.raises(SystemExit, match=problem):
        page(tmp_path / "broken", {name: text.replace(old, new) for name, text in SMALL_API.items()})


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
