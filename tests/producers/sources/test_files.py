"""Task files as people have them: the same tasks from each, or a message with the file, line and cause."""

import gzip
import io
import itertools
import json
import os
import threading
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstream as rs
from rollstream.check.quick import check_tasks
from rollstream.config import load_config
from rollstream.errors import InputError
from rollstream.producers import submit
from rollstream.producers.sources.reader import TaskReader
from rollstream.util.text import PIECE, read_lines
from rollstream.wire.limits import MAX_TASK_BYTES
from tests.support.command import write_jsonl

ROWS = [
    {"id": "a", "question": "Agent number?", "answer": "007", "topic": "spies"},
    {"id": "b", "question": 'Café bill,\nwith "tip"?', "answer": "1,000", "topic": "money"},
    {"id": "c", "question": "Agent number?", "answer": "3/4", "topic": ""},
]
CLEAN = [(row["id"], row["question"], row["answer"], {"topic": row["topic"]}) for row in ROWS]
CSV = (
    "id,question,answer,topic\na,Agent number?,007,spies\n"
    'b,"Café bill,\nwith ""tip""?","1,000",money\nc,Agent number?,3/4,\n'
)
SEMICOLONS = (
    "id;question;answer;topic\na;Agent number?;007;spies\n"
    'b;"Café bill,\nwith ""tip""?";1,000;money\nc;Agent number?;3/4;\n'
)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def brief(tasks):
    return [(task.id, task.prompt, task.reference, task.data) for task in tasks]


SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-no-bom": lambda text: text.encode("utf-32-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "blank-lines": lambda text: f"\n  \n{text}\n\n".encode(),
    "fenced": lambda text: f"```\n{text}```\n".encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), [("t.jsonl", JSONL), ("t.csv", CSV)], ids=["jsonl", "csv"])
def test_how_a_file_was_saved_does_not_change_its_tasks(read, name, text, saved):
    assert brief(read(SAVED[saved](text), name)) == CLEAN


def lines_of(*prompts, encoding="utf-8"):
    return "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in prompts).encode(encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_first_accent_may_come_late(read, caplog, encoding, pack):
    prompts = ["x" * 10_000] * 500 + ["Café?", *["plain", "Größe in €"] * 30]
    assert [task.prompt for task in read(pack(lines_of(*prompts, encoding=encoding)))] == prompts
    assert caplog.text.count("is read as Windows-1252") == (encoding == "cp1252")


LATEX = r"Évaluez la somme $\sqrt{2}$ + $\pi$ pour tout x."
ODD = {
    "latex": r"$\{(\,\!\;\%\_\#\&\$)\}^*$ ≤ é",
    "emoji": "🧑‍🔬🏳️‍🌈©®™",
    "cjk": "龘靐齉爩ｱｲｳｴ",
    "base64": "é" + "aGVsbG8rL3Y4" * 20,
    "controls": "\x1b[31mé\x1b[0m\x01\x02\x7f\x9b.",
    "mojibake": "Mend CafÃ© and itâ€™s",
    "tidier-as-windows-1252": "Où?",
    "charset": "<meta charset=windows-1252> é",
    "coding": "# coding: latin-1 é",
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_valid_unicode_is_read_however_odd_it_looks(read, caplog, odd, encoding):
    assert [task.prompt for task in read(f"prompt\n{ODD[odd]}".encode(encoding), "t.csv")] == [ODD[odd]]
    assert not caplog.text


@pytest.mark.parametrize("title", ["é", "a中", "😊", "# 😊", "\x1b[1m", "+/v8"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_start_with_any_character(read, title, encoding):
    assert read(f"{title}\nprompt\nCafé\n".encode(encoding), "t.csv")[0].prompt == "Café"


@pytest.mark.parametrize(
    "prompt",
    [
        "é",
        "Où",
        "Café",
        "Café!",
        "ÉTÉ À NOËL",
        "Hyvää päivää",
        "3 x 4 ÷ 2 = ½ d'où",
        "£5 or more?",
        "Say charset=utf-8, café",
        "„Fuß“ or “café…”",
        LATEX,
    ],
)
def test_short_windows_1252_is_neither_refused_nor_taken_for_utf_16(read, prompt):
    assert read(f"prompt\n{prompt}\n".encode("cp1252"), "t.csv")[0].prompt == prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("character", ["😊", "\ufeff"], ids=["emoji", "bom"])
def test_a_character_at_the_border_of_a_piece_is_kept(read, encoding, character):
    for shift in (-1, 0, 1):
        prompt = "x" * (PIECE - len('{"prompt": "') + shift) + character + "end"
        assert [task.prompt for task in read(lines_of(prompt, encoding=encoding) * 2)] == [prompt] * 2


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [("utf-8", "cp1252", "UTF-8"), ("cp1252", "utf-8", "Windows-1252"), ("cp1252", "utf-8-sig", "Windows-1252")],
)
@pytest.mark.parametrize("between", [0, 5000])
def test_a_change_of_encoding_is_refused_at_its_line(read, first, then, expected, between):
    content = lines_of("Café", *["plain"] * between, encoding=first) + lines_of("Café", encoding=then)
    with pytest.raises(InputError, match=f"tasks.jsonl, line {between + 2}: this text is not {expected}.*`encoding`"):
        read(content)


def test_a_pipe_that_first_gives_one_byte_may_be_windows_1252():
    assert list(read_lines(io.BytesIO('["Café"]'.encode("cp1252")), b"[", "pipe")) == ['["Café"]']


def test_a_bom_rules_out_windows_1252(read):
    with pytest.raises(InputError, match="line 1: this text is not UTF-8"):
        read(b"\xef\xbb\xbf" + lines_of("Café", encoding="cp1252"))


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1251", "Сколько будет два плюс два?"),
        ("cp1251", "Реши: 2x + 3 = 7"),
        ("gbk", "小明有三个苹果，又买了五个，一共有几个？"),  # noqa: RUF001
        ("shift_jis", "りんごは全部でいくつありますか。"),
    ],
)
def test_another_script_is_refused_until_its_encoding_is_named(read, encoding, prompt):
    prompts = ["plain"] * 5000 + ["A “quoted” word", prompt, prompt, prompt]
    with pytest.raises(InputError, match=r"tasks.jsonl, line 500[12]: .*set `encoding`"):
        read(lines_of(*prompts, encoding=encoding))
    assert [task.prompt for task in read(lines_of(*prompts, encoding=encoding), encoding=encoding)] == prompts


LAYOUTS = {
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Question,,,\nExported on Monday, by hand\n,,,\n" + CSV + ",,,\n",
    "header.csv": CSV.replace("id,question,answer,topic", " ID, Question ,ANSWER,Topic"),
    "joined.csv": CSV.replace("\nc,", "\n\ufeffid,question,answer,topic\nc,"),
    "short-row.csv": CSV.replace("3/4,", "3/4"),
    "space-after-quote.csv": CSV.replace('"1,000",', "1000,")
    .replace("a,Agent number?", 'a, "Agent number?" ')
    .replace("1000", '"1,000"'),
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.jsonl": "// my tasks\n" + JSONL.replace("}\n", "},\n"),
    "no-ending": JSONL,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_how_a_file_is_laid_out_does_not_change_its_tasks(read, name):
    assert brief(read(LAYOUTS[name], name)) == CLEAN


BAD = [
    ("t.jsonl", JSONL + '{"question": "cut', "line 4: not valid JSON"),
    ("t.jsonl", JSONL + "[1, 2]\n", "line 4: a row is an object"),
    ("t.jsonl", JSONL + '{"question": null}\n', r"line 4: the prompt \(question\) is empty"),
    ("t.jsonl", JSONL + '{"question": 12}\n', "line 4: a prompt is text or a list of messages"),
    ("t.jsonl", JSONL + '{"messages": [{"content": "x"}]}\n', "line 4: message 1 has no `role`"),
    ("t.jsonl", JSONL + JSONL, "line 4: the id 'a' is on line 1 too"),
    ("t.jsonl", '{"text": "x"}\n', "line 1: no column is named one of .* the columns are 'text'"),
    ("t.jsonl", '{"prompt": "x", "sampling": {"temprature": 1}}\n', "line 1: .*did you mean 'temperature'"),
    ("t.jsonl", '{"prompt": "\\ud83d"}\n', "line 1: .*surrogates"),
    ("t.jsonl", '{"prompt": "x", "d": ' + "[" * 100 + "]" * 100 + "}\n", "line 1: .*nested more than 64"),
    ("t.jsonl", '{"prompt": "x", "d": ' + "[" * 100_000 + "\n", "line 1: .*nested more than 64"),
    ("t.jsonl", JSONL.encode() + '{"prompt": "é"}\n'.encode("cp1252"), "line 4: this text is not UTF-8"),
    ("t.jsonl", '{"prompt": "Привет"}\n'.encode("cp1251"), "line 1: .*set `encoding`"),
    ("t.jsonl", "", "has no tasks"),
    ("t.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "gzip data is damaged"),
    ("t.json", json.dumps(ROWS, indent=1)[:-1], "ends before its closing"),
    ("t.json", json.dumps(ROWS, indent=1).replace('"b",', '"b"'), "line 10: not valid JSON"),
    ("t.csv", CSV + "d,How many, then?,4,sums\n", "line 6: the header has 4 cells and this row 5"),
    ("t.csv", CSV + "d,How many, then?,4,\n", "line 6: .*put a value that holds ',' in double quotes"),
    (
        "t.csv",
        "text,label\nIt is late.,statement\nIs it late?,question\nGo!,order\n",
        "the columns are 'text', 'label'",
    ),
    ("t.csv", CSV + "Total\n", "line 6: the header has 4 cells and this row 1"),
    ("t.csv", CSV + 'd,"open,4,x\ne,more,5,y\n', "line 6: a double quote opens a cell"),
    ("t.csv", "question,answer,Answer\nx,1,2\n", "line 1: two columns are named 'answer'"),
    ("t.csv", "question,answer\n", "has no tasks"),
    ("t.xlsx", b"PK\x03\x04rest", "Excel workbook: save it as CSV"),
    ("t.parquet", b"PAR1 cut short", "not a whole Parquet file"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_what_cannot_be_read_is_named_with_its_file_and_line(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_size_and_n_have_limits(read):
    with pytest.raises(InputError, match="line 2: the row is over the limit"):
        read('{"prompt": "x"}\n{"prompt": "' + "x" * MAX_TASK_BYTES + '"}\n')
    with pytest.raises(InputError, match=r"line 1: .*1,000,000 samples; the limit is 4,096"):
        read([{"prompt": "x", "k": 10**6}], columns={"n": "k"})


def test_rows_longer_than_a_piece_are_read_whole(read):
    rows = [{"prompt": "é" * 1_500_000}, {"prompt": "short"}]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, text in {
        "t.jsonl": lines,
        "t.json": json.dumps(rows, ensure_ascii=False),
        "t.csv": f"prompt\n{rows[0]['prompt']}\nshort",
    }.items():
        assert [task.prompt for task in read(text, name)] == [row["prompt"] for row in rows]


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": ""}\n{"prompt": "d"}\n')
    reader = TaskReader(
        load_config({"engine": {"kind": "sim"}, "tasks": {"path": path, "skip_bad_rows": True}}).tasks[0]
    )
    assert [(task.id, task.row, task.prompt) for task in reader] == [("0", 0, "a"), ("3", 1, "d")]
    assert reader.skipped == 2


def test_references_stay_as_they_were_written(read):
    values = ["2.50", "1e3", "18", "123456789012345678901234567890", "true", '["a", 1]', "null", "NaN"]
    tasks = read("".join(f'{{"prompt": "x", "answer": {value}}}\n' for value in values))
    assert [task.reference for task in tasks] == [*values[:6], None, None]


def test_other_encodings_lone_columns_and_unquoted_tabs(read):
    assert read(b"prompt\n" + "Привет, мир".encode("cp1251"), "t.csv", encoding="cp1251")[0].prompt == "Привет, мир"
    assert read('prompt\tanswer\n"Hi" means what?\thello\n', "t.tsv")[0].prompt == '"Hi" means what?'


@pytest.mark.parametrize(("separator", "padding"), [(",", ""), (",", "  "), (";", " "), ("\t", ""), ("|", " ")])
def test_white_space_is_kept_inside_quotes_and_dropped_outside(read, separator, padding):
    rows = [
        ["id", "prompt", "answer", "k"],
        ['" a "', '"def f(x):\n"', '"    return x\n"', '" 2"'],
        ["b", "bare", '" ""quoted"", padded\t"', "1"],
    ]
    # After a cell that spans lines, nothing may stand between a closing quote and the separator.
    text = "\n".join(map(f"{separator}{padding}".join, rows[:2])) + "\n" + f"{padding}{separator}".join(rows[2])
    assert [(task.id, task.prompt, task.reference, task.n) for task in read(text, "t.csv", columns={"n": "k"})] == [
        ("a", "def f(x):\n", "    return x\n", 2),
        ("b", "bare", ' "quoted", padded\t', 1),
    ]


def test_options_name_columns_and_add_a_system_prompt_and_a_template(read):
    row = {"Text": {"en": "2+2"}, "meta": {"gold": [4]}, "key": 7, "answer": "kept", "unit": "apples"}
    columns = {"prompt": "text.en", "reference": "meta.gold.0", "id": "key"}
    (task,) = read(
        [row], columns=columns, system="Be brief.", template=r"{prompt} {unit}? Use \boxed{answer}, \boxed{}."
    )

    assert (task.id, task.reference, task.data["answer"], task.data["meta"]) == ("7", "4", "kept", {"gold": [4]})
    assert task.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": r"2+2 apples? Use \boxed{answer}, \boxed{}."},
    ]
    assert read("a,b\n1,2\n", "t.csv", template="{a}+{b}")[0].prompt == "1+2"
    with pytest.raises(InputError, match="there is no column 'gold' for the reference"):
        read(JSONL, columns={"reference": "gold"})
    with pytest.raises(InputError, match="the template names {qestion}, but the columns are"):  # noqa: RUF043
        read(JSONL, template="{qestion}")


def test_a_finished_conversation_gives_its_last_reply_as_the_reference(read):
    messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    assert brief(read([{"messages": messages}])) == [("0", "2+2?", "4", {})]
    assert brief(read(f',messages\n0,"{messages}"\n', "from-pandas.csv")) == [("0", "2+2?", "4", {})]


def test_a_finished_conversation_beside_an_answer_does_not_show_the_model_its_solution(read):
    rows = [{"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "So 4"}], "answer": 4}]
    assert brief(read(rows)) == brief(read(rows, columns={"reference": "answer"})) == [("0", "2+2?", "4", {})]
    assert [task.messages for task in read(rows, columns={"reference": False})] == [rows[0]["messages"]]


def test_a_row_has_its_own_settings_but_names_only_what_the_config_lists(tmp_path):
    rows = [{"prompt": "a", "reward": "strict", "sampling": {"top_k": 2}}, {"prompt": "b", "reward": 0.5}]
    tasks = {"path": write_jsonl(tmp_path / "t.jsonl", rows), "sampling": {"max_tokens": 3}, "reward": "loose"}
    config = load_config({"engine": {"kind": "sim"}, "tasks": tasks, "reward": {"loose": "math", "strict": "exact"}})
    assert [(task.reward, task.sampling, task.data) for task in TaskReader(config.tasks[0], config)] == [
        ("strict", {"max_tokens": 3, "top_k": 2}, {}),
        ("loose", {"max_tokens": 3}, {"reward": 0.5}),
    ]
    write_jsonl(tmp_path / "t.jsonl", [*rows, {"prompt": "c", "workflow": "my_module:solve"}])
    with pytest.raises(InputError, match="line 3: the config's `workflow` does not list 'my_module:solve'"):
        check_tasks(config)


def test_nested_parquet_over_several_row_groups_is_read_in_batches(tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [
                {"role": "system", "content": "Add.", "name": None},
                {"role": "user", "content": f"{i}+1", "name": "u"},
            ],
            "reward_model": {"style": "rule", "ground_truth": f"{i + 1:03}"},
            "extra_info": {"index": i, "tags": ["a", "b"]},
        }
        for i in range(900)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "verl.parquet", row_group_size=300)
    tasks = list(rs.read_tasks(path))
    assert [task.reference for task in tasks] == [f"{i + 1:03}" for i in range(900)]
    assert tasks[700].messages == [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": "700+1", "name": "u"},
    ]
    assert tasks[700].data == {key: value for key, value in rows[700].items() if key != "prompt"}

    # With its last row group spoiled, the first still comes: the file is not read whole.
    column = pq.ParquetFile(path).metadata.row_group(2).column(0)
    with path.open("r+b") as file:
        file.seek(column.dictionary_page_offset)
        file.write(b"\xff" * column.total_compressed_size)
    assert len(list(rs.read_tasks(path, limit=256))) == 256
    with pytest.raises(InputError, match=r"verl\.parquet"):
        list(rs.read_tasks(path))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_file_a_folder_and_a_glob_give_the_same_tasks_in_a_stable_order(tmp_path, ending):
    def write(path, rows):
        return write_jsonl(path, rows) if ending == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), path)

    rows = [{"problem": f"p{i}", "solution": str(i)} for i in range(24)]
    (folder := tmp_path / "data [v2]").mkdir()
    write(tmp_path / f"all.{ending}", rows)
    for part in reversed(range(12)):
        write(folder / f"part-{part}.{ending}", rows[2 * part : 2 * part + 2])
    write(folder / f".part-0.{ending}", rows)
    (folder / "README.md").write_text("# Not tasks")

    for path in (tmp_path / f"all.{ending}", folder, folder / f"*.{ending}", tmp_path / "**" / "part-*"):
        assert brief(rs.read_tasks(path)) == [(str(i), f"p{i}", str(i), {}) for i in range(24)]


def test_any_iterable_is_read_lazily():
    endless = ({"question": f"q{i}", "answer": i} for i in itertools.count())
    assert [(task.prompt, task.reference, task.n) for task in rs.read_tasks(endless, limit=2, n=4)] == [
        ("q0", "0", 4),
        ("q1", "1", 4),
    ]
    assert [task.prompt for task in rs.read_tasks(["one", "two"])] == ["one", "two"]


@pytest.mark.parametrize("start", ["", "[", "prompt\n"], ids=["jsonl", "array", "csv"])
@pytest.mark.slow
def test_an_endless_file_starts_at_once_and_is_read_in_flat_memory(tmp_path, monkeypatch, start):
    os.mkfifo(path := tmp_path / "endless")
    row = {"": '{"prompt": "%s"}\n', "[": '{"prompt": "%s"},', "prompt\n": "%s\n"}[start] % ("x" * 20_000)

    def write():
        with pytest.raises(BrokenPipeError), open(path, "w", buffering=1) as pipe:
            pipe.write(start)
            while True:
                pipe.write(row)

    (writer := threading.Thread(target=write, daemon=True)).start()
    tracemalloc.start()
    count = sum(1 for _ in rs.read_tasks(path, limit=1500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    writer.join()
    assert count == 1500 and peak < 10e6  # Of 30 MB.

    monkeypatch.setattr(submit, "_CHECKED_ROWS", 100)
    (writer := threading.Thread(target=write, daemon=True)).start()
    check_tasks(load_config({"engine": {"kind": "sim"}, "tasks": path}))
    writer.join()


@pytest.mark.slow
def test_a_hugging_face_data_set_is_loaded_from_a_local_copy(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (copy := tmp_path / "sums" / "main").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(ROWS), copy / "train.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), copy / "test.parquet")
    files = [{"split": split, "path": f"main/{split}.parquet"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (copy.parent / "README.md").write_text(f"---\n{card}\n---\n")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")

    assert brief(rs.read_tasks(f"hf:{copy.parent}", subset="main")) == CLEAN
    assert brief(rs.read_tasks(f"hf:{copy.parent}", split="test")) == CLEAN[:1]
    assert brief(rs.read_tasks(tmp_path / "saved")) == CLEAN
    with pytest.raises(InputError, match="there is no split 'dev': set `split` to one of train, test"):
        list(rs.read_tasks(f"hf:{copy.parent}", split="dev"))
