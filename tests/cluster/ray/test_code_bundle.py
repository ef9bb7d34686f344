"""The code bundle: the user's files and variables that are shipped to other nodes."""

import os
import shutil

import pytest

from rollstream.cluster.ray import code_bundle
from rollstream.errors import InputError


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"# {name}\n")


def test_code_and_listed_files_are_packed_and_nothing_else(make_config, tmp_path):
    wanted = ["project/flow.py", "project/kit/tool.py", "project/prompts/a/b.txt", "common/grade.py", "common/util.py"]
    write(tmp_path, *wanted, "project/train.jsonl", "project/.git/hook.py", "project/env/pyvenv.cfg")
    write(tmp_path, "project/env/lib/numpy.py", "project/out/saved.py", "unrelated.py")
    config = make_config(
        base=tmp_path / "project",
        dir=tmp_path / "project/out",
        workflow="flow:solve",
        reward="../common/grade.py:grade",
        cluster={"files": ["prompts"]},
    )
    assert set(code_bundle.files(config)) == {tmp_path / name for name in wanted}


def test_built_ins_and_installed_packages_need_no_files(make_config, tmp_path):
    write(tmp_path, "flow.py")
    assert code_bundle.files(make_config(workflow="chat", reward="json:dumps")) == {}


@pytest.mark.parametrize("change", ["none", "missing", "outdated"])
def test_a_node_uses_its_own_files_only_where_they_are_the_same(change, make_config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path, "work/project/flow.py", "work/grade.py")
    config = make_config(base=tmp_path / "work/project", workflow="flow.py:solve", reward="../grade.py:grade")
    packed = code_bundle.CodeBundle({}, code_bundle.files(config))
    if change == "missing":
        shutil.rmtree(tmp_path / "work")
    elif change == "outdated":
        (tmp_path / "work/grade.py").write_text("old")

    base = packed.unpack(config).base
    assert (base == config.base) == (change == "none")
    assert (base / "../grade.py").read_text() == "# work/grade.py\n" and (base / "flow.py").exists()


def test_variables_arrive_as_they_are(make_config, monkeypatch):
    monkeypatch.setattr(os, "environ", {"KEY": "a$HOME${B}"})
    config = make_config(cluster={"env": ["KEY", "MODE=a=b", "EMPTY="]})
    packed = code_bundle.CodeBundle(code_bundle.variables(config), {})
    os.environ.clear()
    packed.unpack(config)
    assert os.environ == {"KEY": "a$HOME${B}", "MODE": "a=b", "EMPTY": ""} and "HOME" not in repr(packed)


def test_what_cannot_be_shipped_is_named_in_the_error(make_config, tmp_path):
    with pytest.raises(InputError, match="NO_SUCH_VARIABLE is not set"):
        code_bundle.variables(make_config(cluster={"env": ["NO_SUCH_VARIABLE"]}))
    with pytest.raises(InputError, match=r"no file in .* matches '\*\.csv'"):
        code_bundle.files(make_config(cluster={"files": ["*.csv"]}))
    with pytest.raises(InputError, match="is not a glob relative to"):
        code_bundle.files(make_config(cluster={"files": [str(tmp_path)]}))
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(InputError, match=r"65 MiB and the limit is 64; the largest is .*weights\.bin"):
        code_bundle.files(make_config(cluster={"files": ["*.bin"]}))
