"""A config as people save and type it."""

import pytest

from rollstream.config import Config, load_config
from rollstream.errors import InputError

TEXT = "name: demo\ntasks:\n  path: t.jsonl\n  system: Café\nengine: {kind: sim}\n"


@pytest.fixture
def load(tmp_path):
    def load_(content, *overrides):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load_


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
        ("# A comment.\n" * 5000 + TEXT).encode("cp1252"),
        f"# coding: cp1252\n{TEXT}",
        TEXT.replace("\n", "\r\n"),
        TEXT.replace(": ", ":\xa0", 3).replace("  ", "\xa0\xa0"),
        f"```yaml\n{TEXT}```\n",
    ],
    ids=["bom", "utf-16", "no-bom", "windows-1252", "late-accent", "coding", "crlf", "no-break-spaces", "fenced"],
)
def test_how_a_config_was_saved_does_not_change_it(load, content):
    assert load(content) == load(TEXT)


@pytest.mark.parametrize(
    ("content", "line"),
    [(TEXT.replace("Café", "Отвечай кратко").encode("cp1251"), 4), (TEXT.encode() + "# Café".encode("cp1252"), 6)],
    ids=["cp1251", "mixed"],
)
def test_a_config_in_another_encoding_is_refused(load, content, line):
    with pytest.raises(InputError, match=f"run.yaml, line {line}: this text is not UTF-8: save it as UTF-8$"):
        load(content)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (b"# caf\xe9\n", b"\n", "line 5: this text is not Windows-1252, as line 1 is"),
        (b"", b"  # caf\xe9\n", "line 4: this text is not UTF-8"),
        (b"", b"\n# caf\xe9\n", "line 5: this text is not UTF-8"),
    ],
    ids=["above", "beside", "below"],
)
@pytest.mark.parametrize("text", ["Réponds", "π?", "It’s", "答"])  # noqa: RUF001
def test_one_latin_1_byte_in_a_utf_8_config_is_refused_at_its_line(load, before, after, message, text):
    with pytest.raises(InputError, match=f"run.yaml, {message}: save it as UTF-8$"):
        load(before + TEXT.partition("Café")[0].encode() + text.encode() + after + b"engine: {kind: sim}\n")


def test_values_are_what_they_look_like(load):
    config = load(
        "name: 2025-01-31\nseed: 010\nengine: {kind: sim, args: {latency: 1e-3}}\ntasks: t.csv", "tasks.template={q} #1"
    )
    assert (config.name, config.seed, config.engine.args) == ("2025-01-31", 10, {"latency": 0.001})
    assert config.tasks[0].template == "{q} #1"


@pytest.mark.parametrize(("tasks", "key"), [("a.csv", "n"), ("[a.csv]", "n"), ("[b.csv, a.csv]", "1.n")])
def test_a_bare_path_takes_an_override(load, tasks, key):
    last = load(f"engine: {{kind: sim}}\ntasks: {tasks}", f"tasks.{key}=7").tasks[-1]
    assert str(last.path).endswith("a.csv") and last.n == 7


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("name: again\n", "line 6: 'name' is given twice"),
        ("runners:\n\tcount: 2\n", "line 7: YAML is indented with spaces"),
        ("stages: [{tasks: a.csv}]\n", "each stage has its own `tasks`"),
        ("eval: {tasks: {path: e.csv, sampling: {temperature: -1}}}\n", "sampling.temperature"),
        ("eval: {tasks: '-'}\n", "cannot resume from standard input"),
    ],
)
def test_a_mistake_is_named(load, more, message):
    with pytest.raises(InputError, match=message):
        load(TEXT + more)


def test_a_config_reaches_the_services_unchanged(load):
    stages = "stages: [{tasks: [a/train.csv, 'b/train*.csv', 'hf:org/set'], sampling: {top_k: 2}}]"
    config = load(f"engine: {{kind: sim}}\neval: {{tasks: e.csv}}\n{stages}")
    assert [source.name for source in config.sources] == ["train", "train-2", "set", "e"]
    assert Config.model_validate_json(config.model_dump_json()).sources == config.sources
