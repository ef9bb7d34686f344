"""Rows in the layouts of public data sets: the whole question, the right reference, or a refusal with its remedy."""

import csv
import io
import json

import pytest

from rollstream.config import SourceConfig, load_config
from rollstream.errors import InputError
from rollstream.producers.sources.reader import TaskReader

CITIES = ["Rome", "Paris", "Oslo"]
ASKED = "Capital?\n\nA. Rome\nB. Paris\nC. Oslo"
TESTS = ["assert twice(2) == 4", "assert set(twice([1])) == {1}"]
SHOWN = "\n\nThe code must pass these tests:\n" + "\n".join(TESTS)
Q = {"question": "Capital?"}

# Each case has a row, its prompt and reference, and the columns that go into the prompt.
ROWS = {
    "final-answer": ({"problem": "1+1?", "solution": "Count.", "final_answer": "2"}, "1+1?", "2", "problem"),
    "blank-final-answer": (
        {"problem": "Prove it.", "solution": "So.", "final_answer": ""},
        "Prove it.",
        None,
        "problem",
    ),
    "svamp": (
        {"Body": "Al has 3.", "Question": "How many?", "Answer": 3},
        "Al has 3.\n\nHow many?",
        "3",
        "Body Question",
    ),
    "body-in-question": ({"body": "Al has 3.", "question": "Al has 3. Sum?"}, "Al has 3. Sum?", None, "body question"),
    "squad": (
        {"context": "Al won.", "question": "Who?", "answers": {"text": ["Al", "al"], "answer_start": [0, 0]}},
        "Al won.\n\nWho?",
        '["Al", "al"]',
        "context question",
    ),
    "accepted": (Q | {"golden_answers": ["Paris", "Lutèce"]}, "Capital?", '["Paris", "Lutèce"]', "question"),
    "mmlu": (Q | {"choices": CITIES, "answer": 1}, ASKED, "B", "question choices"),
    "first-index": (Q | {"choices": CITIES, "answer": 0}, ASKED, "A", "question choices"),
    "letter": (Q | {"options": CITIES, "answer": "(b)", "answer_index": 1}, ASKED, "B", "question options"),
    "text": (Q | {"options": CITIES, "answer": "Paris"}, ASKED, "B", "question options"),
    "letter-and-text": (Q | {"options": CITIES, "answer": "B. Paris"}, ASKED, "B", "question options"),
    "arc": (Q | {"choices": {"text": CITIES, "label": list("ABC")}, "answerKey": "B"}, ASKED, "B", "question choices"),
    "arc-numbered": (
        Q | {"choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "1"},
        "Capital?\n\n1. 2\n2. 1",
        "1",
        "question choices",
    ),
    "labelled-objects": (
        Q
        | {"choices": [{"label": label, "text": text} for label, text in zip("ABC", CITIES, strict=True)], "label": 1},
        ASKED,
        "B",
        "question choices",
    ),
    "aqua": (Q | {"options": ["A)Rome", "B)Paris", "C)Oslo"], "correct": "B"}, ASKED, "B", "question options"),
    "medqa": (
        Q | {"options": dict(zip("ABC", CITIES, strict=True)), "answer": "Paris"},
        ASKED,
        "B",
        "question options",
    ),
    "race": (
        Q | {"article": "France.", "options": CITIES, "answer": "B"},
        f"France.\n\n{ASKED}",
        "B",
        "article question options",
    ),
    "option-columns": (Q | dict(zip("ABC", CITIES, strict=True)) | {"answer": "B"}, ASKED, "B", "question A B C"),
    "answers-as-options": (Q | {"answers": CITIES, "correct": 1}, ASKED, "B", "question answers"),
    "options-in-question": ({"question": ASKED, "options": CITIES, "answer": 1}, ASKED, "B", "question options"),
    "options-as-text": (
        Q | {"options": "a) x, b) y", "correct": "b"},
        "Capital?\n\na) x, b) y",
        "b",
        "question options",
    ),
    "no-options": (Q | {"options": [], "answer": 7}, "Capital?", "7", "question"),
    "settings": (Q | {"options": {"timeout": 5}, "answer": 0}, "Capital?", "0", "question"),
    "operands": ({"question": "2+3?", "a": 2, "b": 3, "answer": 5}, "2+3?", "5", "question"),
    "whole-prompt": (
        {"prompt": "Pick.", "choices": CITIES, "context": "x", "answer": "Oslo"},
        "Pick.",
        "Oslo",
        "prompt",
    ),
    "json-question": ({"prompt": '[{"from": 1, "to": 2}] Sum?'}, '[{"from": 1, "to": 2}] Sum?', None, "prompt"),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        "2+2?",
        "4",
        "conversations",
    ),
    "alpaca": ({"instruction": "Add.", "input": "2, 2", "output": "4"}, "Add.\n\n2, 2", "4", "instruction input"),
    "alpaca-no-input": ({"instruction": "Greet.", "input": "", "output": "Hi"}, "Greet.", "Hi", "instruction"),
    "mbpp": ({"text": "Double.", "code": "…", "test_list": TESTS}, f"Double.{SHOWN}", None, "text test_list"),
    "mbpp-sanitized": ({"prompt": "Use set().", "test_list": TESTS}, f"Use set().{SHOWN}", None, "prompt test_list"),
    "hidden-tests": ({"prompt": "Write twice(x).", "test_list": TESTS}, "Write twice(x).", None, "prompt"),
}


def as_csv(rows):
    """Write rows as pandas does, with Python's literals for lists and maps."""
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("case", ROWS)
def test_a_known_layout_is_read_with_no_options_from_any_format(read, case):
    row, prompt, reference, _ = ROWS[case]
    for content, name in (([row], "t.jsonl"), ([row], "t.parquet"), (as_csv([row]), "t.csv")):
        assert [(task.prompt, task.reference) for task in read(content, name)] == [(prompt, reference)], name


@pytest.mark.parametrize("case", ROWS)
def test_the_mapper_names_each_column_that_went_into_the_prompt(case):
    row, _, _, columns = ROWS[case]
    list(reader := TaskReader(SourceConfig(path="rows"), rows=[row]))
    assert {name for role, name in reader.mapper.used.items() if role != "reference"} == set(columns.split())


@pytest.mark.parametrize("case", ROWS)
def test_every_column_that_release_0_1_left_in_the_data_is_still_there(read, case):
    row = ROWS[case][0]
    # That release refused these rows unless it was told the prompt's column.
    options = {"columns": {"prompt": next(iter(row))}} if case.startswith(("sharegpt", "alpaca", "mbpp")) else {}
    (before,), (now,) = (
        read([row | {"conversations": "x"} if case == "sharegpt" else row], reading=1, **options),
        read([row]),
    )
    assert {name: now.data[name] for name in before.data} == before.data


def test_code_rows_keep_their_tests_and_solutions(read):
    row = {"task_id": "H/0", "entry_point": "f", "canonical_solution": "    return 1\n", "test": "def check(c): ..."}
    (task,) = read([row | {"prompt": "def f():\n"}])
    assert (task.prompt, task.reference, task.data) == ("def f():\n", None, row)
    row = {"task_id": 1, "code": "def twice(x): ...", "test_list": TESTS, "test_setup_code": ""}
    assert read([row | {"text": "Double."}])[0].data == row


def test_a_user_who_lays_the_prompt_out_gets_it_as_it_is(read):
    rows = [Q | {"body": "France.", "choices": CITIES, "answer": 1}]

    def brief(**options):
        return [(task.prompt, task.reference) for task in read(rows, **options)]

    assert brief(template="{prompt}\nOne letter.") == [(f"France.\n\n{ASKED}\nOne letter.", "B")]
    assert brief(template="{prompt} ({body})") == [(f"{ASKED} (France.)", "B")]
    assert brief(template="{prompt} 0: {choices.0}") == [("France.\n\nCapital? 0: Rome", "1")]
    assert brief(template="{question}") == brief(columns={"prompt": "question"}) == [("Capital?", "1")]
    assert read([Q | {"answers": CITIES, "correct": 1}], template="{question} {answers}")[0].reference is None


def test_rows_of_different_layouts_may_share_a_parquet_file(read):
    cases = [ROWS[case] for case in ("sharegpt", "alpaca", "mbpp", "mmlu")]
    tasks = read([row for row, *_ in cases], "t.parquet")
    assert [(task.prompt, task.reference) for task in tasks] == [case[1:3] for case in cases]


NUMBERS = ["1", "2", "3", "4"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(NUMBERS, 2)], "C"),
        ([(CITIES, "1"), (NUMBERS, "2")], "BC"),
        ([(CITIES, "Paris"), (NUMBERS, 2)], "BB"),
        ([(NUMBERS, "4"), (NUMBERS, "2")], "DB"),
        ([([1.5, 2.5], 2.5)], "B"),
        ([(["B", "A"], "A")], "A"),
        ([(CITIES, "Oslo"), (["B", "A"], "A")], "CB"),
    ],
)
def test_a_reference_that_could_mean_two_options_is_read_as_the_earlier_rows_were(read, rows, expected):
    tasks = read([Q | {"options": options, "answer": answer} for options, answer in rows])
    assert "".join(task.reference for task in tasks) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(NUMBERS, "2")], "line 1: the reference 2 may be the text of option B or the index of option C"),
        ([([1, 2, 3, 4], 2)], "line 1: the reference 2 may be the text of option B or the index of option C"),
        ([(CITIES, 1), (CITIES, 3)], "line 2: the reference 3 is none of the 3 options' indexes from 0"),
        (
            [(NUMBERS, 2), (NUMBERS, 4)],
            "line 2: the reference 4 is an option's text, but an earlier row's is its index",
        ),
        ([(CITIES, "Oslo"), (CITIES, 1)], "line 2: the reference 1 is an option's index, but an earlier row's is its"),
        ([("Rome|Paris", 1)], "line 1: .* the options are not a list"),
        ([("['Rome' 'Paris']", "B")], "line 1: .* has no commas"),
        ([({"text": CITIES, "label": ["A"]}, "A")], "line 1: there are 3 options and 1 labels"),
        ([(["x"] * 703, "A")], "line 1: there are 703 options; the limit is 702"),
    ],
)
def test_options_or_a_reference_that_would_take_a_guess_are_refused(read, rows, message):
    with pytest.raises(InputError, match=message):
        read([Q | {"options": options, "answer": answer} for options, answer in rows])


def test_earlier_turns_and_a_system_column_come_before_the_prompt(read):
    said = [("system", "Be brief."), ("user", "1+1?"), ("assistant", "2"), ("user", "Twice that?")]
    turns = [{"from": who, "value": text} for who, text in [("human", "1+1?"), ("gpt", "2"), ("human", "Twice that?")]]
    rows = [
        {"system": "Be brief.", "conversations": turns},
        {"system": "Be brief.", "history": [["1+1?", "2"]], "instruction": "Twice that?"},
    ]
    for task in read(rows, system="Unused."):
        assert task.messages == [{"role": role, "content": text} for role, text in said]
    with pytest.raises(InputError, match="line 1: message 1 is from 'narrator', which is none of"):
        read([{"conversations": [{"from": "narrator", "value": "x"}]}])


def function(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"name": name, "description": f"Does {name}.", "parameters": parameters}


ADD, FIND = function("add", a="integer", b="integer"), function("find", query="string")
OFFERED = [[{"type": "function", "function": schema}] for schema in (ADD, FIND)]
TOOLS = {
    "openai": lambda schema: [{"type": "function", "function": schema}],
    "bare": lambda schema: [schema],
    "flat": lambda schema: [{"type": "function", **schema}],
    "json-text": lambda schema: json.dumps([schema]),
    "json-items": lambda schema: [json.dumps(schema)],
    "json-parameters": lambda schema: [schema | {"parameters": json.dumps(schema["parameters"])}],
    "anthropic": lambda schema: [{key.replace("parameters", "input_schema"): value for key, value in schema.items()}],
}


@pytest.mark.parametrize("form", TOOLS)
def test_each_row_is_offered_its_own_tools(read, form):
    rows = [{"prompt": "x", "tools": TOOLS[form](schema)} for schema in (ADD, FIND)]
    for content, name in ((rows, "t.jsonl"), (rows, "t.parquet"), (as_csv(rows), "t.csv")):
        assert [task.tools for task in read(content, name)] == OFFERED, name
    assert [task.data for task in read(rows)] == [{"tools": row["tools"]} for row in rows]
    assert [task.tools for task in read(rows, columns={"tools": False})] == [[], []]


@pytest.mark.parametrize("value", [["add", "find"], "add, find", [], "[]", 3, [{"name": "add"}], {"add": True}])
def test_a_tools_column_without_schemas_is_data(read, value):
    (task,) = read([{"prompt": "x", "tools": value}])
    assert (task.tools, task.data) == ([], {"tools": value})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([ADD, "find"], "tool 2 is not a function's schema"),
        ([{"type": "function", "function": {}}], "tool 1 is not a function's schema"),
        (json.dumps([ADD])[:-5], "the tools look like a list of schemas, but are not valid JSON"),
        ([ADD | {"parameters": "a, b"}], "the parameters of the tool 'add' are not a JSON schema"),
    ],
)
def test_a_broken_schema_is_refused(read, value, message):
    with pytest.raises(InputError, match=f"line 1: {message}"):
        read([{"prompt": "x", "tools": value}])


def called(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    said = [{"role": "user", "content": "x"}, {"role": "assistant", "tool_calls": [call]}]
    return [*said, {"role": "tool", "content": "y"}]


def test_the_nulls_that_parquet_adds_are_dropped_and_those_written_in_json_are_not(read):
    chats = [called("add", {"a": 2, "b": 3}), called("find", {"query": "z"})]
    assert [task.messages for task in read([{"messages": chat} for chat in chats], "t.parquet")] == chats

    schema = {"name": "find", "parameters": {"properties": {"query": {"default": None}}}}
    (task,) = read([{"messages": called("find", {"query": None}), "tools": [schema]}])
    assert (task.messages, task.tools[0]["function"]) == (called("find", {"query": None}), schema)


def test_sharegpt_calls_and_observations_become_tool_messages(read):
    call = json.dumps({"name": "add", "arguments": {"a": 2}})
    turns = [
        {"from": who, "value": text} for who, text in [("human", "x"), ("function_call", call), ("observation", "y")]
    ]
    assert read([{"conversations": turns}])[0].messages == called("add", {"a": 2})


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_text_parts_work_with_a_template_a_system_prompt_and_a_last_reply(read):
    messages = [{"role": "user", "content": parts("2+", "2?")}, {"role": "assistant", "content": parts("4")}]
    (task,) = read([{"messages": messages}], template="Q: {prompt}", system="Add.")
    assert ([message["content"] for message in task.messages], task.reference) == (["Add.", "Q: 2+2?"], "4")
    assert read([{"messages": messages}], "t.parquet")[0].prompt == "2+2?"


@pytest.mark.parametrize("kind", ["input_audio", "video"])
def test_a_part_that_is_neither_text_nor_an_image_is_refused_with_its_row(read, kind):
    rows = [{"messages": [{"role": "user", "content": parts("x") + more}]} for more in ([], [{"type": kind}])]
    with pytest.raises(InputError, match=f"row 2: message 1 has a content part of type '{kind}'"):
        read(rows, "t.parquet")


@pytest.mark.parametrize(
    ("column", "blank", "image"),
    [
        ("images", [], ["plot.png"]),
        ("image", {"bytes": None, "path": None}, {"bytes": b"\x89PNG", "path": None}),
        ("image", "python:3.12", "data:image/png;base64,AAAA"),
        ("Image", "localhost:5000/env@sha256:ab", "https://example.com/1"),
    ],
)
def test_a_row_with_a_bad_image_is_refused_until_the_column_is_ignored(read, column, blank, image):
    rows = [{"prompt": "x", column: value} for value in (blank, image)]
    with pytest.raises(InputError, match=f"row 2: the column '{column}': .*`columns.images` .* is false"):
        read(rows, "t.parquet")
    assert [task.data for task in read(rows, "t.parquet", columns={"images": False})] == [
        {column: blank},
        {column: image},
    ]


def test_template_variables_come_from_the_row_then_the_task_set_then_the_stage(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        'prompt,chat_template_kwargs,chat_template_kwargs.think\nx,,\ny,"{""b"": 3}",FALSE\n'
    )
    stage = {"tasks": {"path": path, "chat_template_kwargs": {"b": 2}}, "chat_template_kwargs": {"a": 1, "b": 1}}
    config = load_config({"engine": {"kind": "sim"}, "stages": [stage]})
    assert [task.chat_template_kwargs for task in TaskReader(config.sources[0], config)] == [
        {"a": 1, "b": 2},
        {"a": 1, "b": 3, "think": False},
    ]


@pytest.mark.parametrize("stop", ["</search>", "\n\n", " Q: ", "[1]", ["\nQ:", " "]])
def test_a_row_has_its_own_stop_strings_with_their_white_space(read, stop):
    expected = {"stop": stop if isinstance(stop, list) else [stop]}
    quoted = io.StringIO()
    csv.writer(quoted, quoting=csv.QUOTE_ALL).writerows([["prompt", "sampling.stop"], ["x", stop]])
    for content, name in (
        ([{"prompt": "x", "sampling": {"stop": stop}}], "t.jsonl"),
        ([{"prompt": "x", "sampling": {"stop": stop}}], "t.parquet"),
        (as_csv([{"prompt": "x", "sampling": json.dumps({"stop": stop})}]), "t.csv"),
        (quoted.getvalue(), "own-column.csv"),
    ):
        assert read(content, name, sampling={"stop": "unused"})[0].sampling == expected, name
