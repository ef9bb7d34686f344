"""Every start does the cheap checks, and stops only for what is certain."""

import pytest

from rollstream.check.full import check
from rollstream.config import load_config
from rollstream.errors import InputError
from rollstream.stack.preflight import preflight
from tests.support.templates import save_tokenizer

EXPRESSIONS = {i: {"answer": f"\\sqrt{{{i}}}x"} for i in range(12)}
PLAIN = "{{ style }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
OWN_CALLS = "{{ tools }}" + PLAIN.replace(
    "</s>", "{% for c in m.tool_calls %}RUN {{ c.function.name }} ON {{ c.function.arguments }}{% endfor %}</s>"
)
TOOLS = {"tools": ["own.py:add"]}
FILES = {
    "own.py": "def add(a: int, b: int):\n    'Add.'\nasync def solve(task, ctx): ...",
    "cut.jinja": "{% for m in messages %}",
    "strict.jinja": "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}" + PLAIN,
}


def test_a_sound_config_starts_in_silence(project, caplog):
    preflight(load_config(project()))
    assert not caplog.records


def test_some_refused_tasks_a_leak_and_an_unused_column_are_only_warnings(project, caplog):
    preflight(load_config(project(rows={3: EXPRESSIONS[3], 4: {"table": "\x1b[2J"}}, eval={"tasks": "sums.jsonl"})))
    for said in ("1 of 12 tasks will die at once", "`symbolic`", "12 of 12 tasks are also trained on", "{table}"):
        assert said in caplog.text
    assert "\x1b" not in caplog.text


def test_a_set_that_is_all_refused_stops_a_new_run_but_not_one_that_has_begun(project, caplog, monkeypatch):
    monkeypatch.setattr("rollstream.check.quick._SECONDS", 0)
    config = load_config(project(rows=EXPRESSIONS))
    with pytest.raises(InputError, match=r"no task of task set 'sums' can be graded: .*'0'.*`symbolic`"):
        preflight(config)
    config.dir.mkdir(parents=True)
    (config.dir / "config.json").write_text("{}")
    preflight(config)
    assert "12 of 12 tasks will die" in caplog.text


def test_a_reward_that_no_task_gives_its_required_argument_stops_the_start(project):
    files = {"own.py": "def grade(data_source, solution_str, ground_truth): ..."}
    with pytest.raises(InputError, match="needs the argument 'ground_truth'"):
        preflight(load_config(project(files=files, reward="own.py:grade")))


def test_one_task_that_can_be_graded_or_that_was_not_read_lets_the_run_start(project, monkeypatch):
    monkeypatch.setattr("rollstream.check.quick._SECONDS", 0)
    config = load_config(project(rows=EXPRESSIONS | {11: {}}))
    preflight(config)
    monkeypatch.setattr("rollstream.producers.submit._CHECKED_ROWS", 11)
    preflight(config)


@pytest.fixture
def templated(project, tmp_path):
    """Return a function that loads a config whose `sim` engine has a real tokenizer with this chat template."""

    def load(source=PLAIN, engine={}, **settings):  # noqa: B006
        save_tokenizer(tmp_path / "model", source)
        engine = {"kind": "sim", "tokenizer": "./model"} | engine
        return load_config(project(engine=engine, files=FILES, **settings))

    return load


MISSPELT = {"chat_template_kwargs": {"stile": 1}}
CERTAIN = {
    "a missing file": ("gone.jinja", {"engine": {"chat_template": "gone.jinja"}}),
    "a file that is no Jinja": ("cut.jinja, line 1", {"engine": {"chat_template": "cut.jinja"}}),
    "an unknown tool format": ("did you mean 'hermes'", {"engine": {"tool_format": "hermess"}}),
    "the engine's variable": ("did you mean 'style'", {"engine": MISSPELT}),
    "a task set's variable": ("did you mean 'style'", {"tasks": {"path": "sums.jsonl"} | MISSPELT}),
    "a variable and no tasks": ("did you mean 'style'", {"engine": MISSPELT, "tasks": None}),
    "a judge's variable": ("no variable 'stile'", {"models": {"judge": {"kind": "sim"} | MISSPELT}}),
    "a variable on another cluster": ("did you mean 'style'", {"engine": MISSPELT, "ray": "auto"}),
    "calls that cannot be read back": ("cannot be read back", {"source": OWN_CALLS, "workflow": "tools"} | TOOLS),
}


@pytest.mark.parametrize(("said", "settings"), CERTAIN.values(), ids=CERTAIN)
async def test_a_template_under_which_tasks_must_die_stops_the_start_and_fails_the_check(templated, said, settings):
    config = templated(**settings)
    with pytest.raises(InputError, match=said):
        preflight(config)
    (error,) = (finding for finding in await check(config) if finding.status == "error")
    assert error.kind == "template" and said in error.message


UNCERTAIN = {
    "a variable that is read": {"engine": {"chat_template_kwargs": {"style": 1}}},
    "tools that a workflow may only call": {"source": OWN_CALLS, "workflow": "own.py:solve"} | TOOLS,
    "tools that no set asks for": {"source": OWN_CALLS, "workflow": {"plain": "chat", "solver": "tools"}} | TOOLS,
    "a template that wants a system prompt": {
        "engine": {"chat_template": "strict.jinja"},
        "tasks": {"path": "sums.jsonl", "system": "Be brief."},
    },
    "a tokenizer that only the nodes have": {"engine": {"tokenizer": "./elsewhere"} | MISSPELT, "ray": "auto"},
    "a file that only the nodes have": {"engine": {"chat_template": "/nodes/only.jinja"}, "ray": "auto"},
}


@pytest.mark.parametrize("settings", UNCERTAIN.values(), ids=UNCERTAIN)
async def test_a_template_that_may_work_stops_nothing(templated, settings):
    config = templated(**settings)
    preflight(config)
    assert [finding for finding in await check(config) if finding.status == "error"] == []


def test_a_start_loads_no_tokenizer_for_a_template_that_the_config_leaves_alone(templated, monkeypatch):
    loaded = []
    monkeypatch.setattr("rollstream.check.templates.load_renderer", lambda *given: loaded.append(given))
    preflight(templated())
    assert not loaded
