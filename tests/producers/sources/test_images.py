"""Images in task files: each in its place and with its original bytes, or a refusal with the file and the row."""

import base64
import csv
import io
import json
import os

import pyarrow as pa
import pytest
from PIL import Image

import rollstream as rs
from rollstream.config import SourceConfig
from rollstream.errors import InputError
from rollstream.producers import feeder, submit
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.wire.media import Media
from rollstream.wire.messages import pieces_of
from tests.support.command import write_jsonl
from tests.support.vision import png
from tests.support.waiting import eventually

Image.new("RGB", (32, 32), "blue").save(_file := io.BytesIO(), "JPEG", quality=31)
RED, BLUE = png("red"), _file.getvalue()
URL = rs.image(RED).data_url
BARE = {"type": "image"}


@pytest.fixture(autouse=True)
def files(tmp_path):
    """Put the images beside the task files, which is not the working folder."""
    (tmp_path / "in here").mkdir()
    for name, data in {"red.png": RED, "blue@2x.jpg": BLUE, "in here/red.png": RED, "cut.png": RED[:60]}.items():
        (tmp_path / name).write_bytes(data)


def user(*content):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]}]


def shown(task):
    """Return the texts and the images' files of all of a task's messages."""
    pieces = (piece for message in task.messages for piece in pieces_of(message["content"]))
    return [piece.data if isinstance(piece, Media) else piece for piece in pieces]


BOTH = ["red.png", "blue@2x.jpg"]
ROWS = {
    "data-url": ({"messages": user("a", {"type": "image_url", "image_url": {"url": URL}})}, ["a", RED]),
    "path-in-a-part": ({"messages": user({"type": "image_url", "image_url": {"url": "red.png"}}, "a")}, [RED, "a"]),
    "verl": ({"prompt": user("<image>a<image>"), "images": [{"image": BOTH[0]}, BOTH[1]]}, [RED, "a", BLUE]),
    "trl": ({"prompt": user("a", BARE, BARE), "images": BOTH}, ["a", RED, BLUE]),
    "trl-with-indexes": ({"prompt": user(BARE | {"index": 1}, BARE | {"index": 0}), "images": BOTH}, [BLUE, RED]),
    "part-and-column": ({"prompt": user(BARE | {"image": URL}, BARE), "image": BOTH[1]}, [RED, BLUE]),
    "llava": (
        {"conversations": [{"from": "human", "value": "<image>\na"}, {"from": "gpt", "value": "b"}], "image": BOTH[0]},
        [RED, "\na"],
    ),
    "no-placeholder": ({"question": "a", "images": BOTH}, [RED, BLUE, "a"]),
    "name-like-a-container": ({"question": "a", "Image": BOTH[1]}, [BLUE, "a"]),
    "windows-path": ({"question": "a", "image_path": "in here\\red.png"}, [RED, "a"]),
    "where-it-came-from": ({"question": "a", "image": URL, "image_url": "https://example.invalid/a"}, [RED, "a"]),
    "base-64": ({"question": "a", "image": base64.b64encode(BLUE).decode()}, [BLUE, "a"]),
    "context-and-options": (
        {"context": "c", "question": "a <image>?", "choices": ["x", "<image>"], "images": BOTH},
        ["c\n\na ", RED, "?\n\nA. x\nB. ", BLUE],
    ),
    "history": ({"instruction": "a", "history": [["u", "v"]], "image": BOTH[0]}, ["u", "v", RED, "a"]),
    "mmmu": (
        {"question": "<image 2>", "options": "['<image 1>', '<image 2>']", "image_2": BOTH[1], "image_1": BOTH[0]},
        [BLUE, "\n\nA. ", RED, "\nB. ", BLUE],
    ),
    "container": ({"prompt": "<image>", "image": "python:3.12"}, ["<image>"]),
    "no-images-at-all": ({"prompt": "Is <image> a tag of SVG?"}, ["Is <image> a tag of SVG?"]),
}


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.csv"])
@pytest.mark.parametrize(("row", "expected"), ROWS.values(), ids=ROWS)
def test_each_image_is_in_its_place(read, row, expected, name):
    content = [row] if name == "t.jsonl" else json.dumps([row], indent=2)
    if name == "t.csv":
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(text := io.StringIO()).writerows([row, cells])
        content = text.getvalue()
    (task,) = read(content, name)
    assert shown(task) == expected
    assert not any(file in repr(task.data) for file in (*BOTH, "red.png", "base64"))


def test_a_file_url_and_bytes_in_parquet_are_read(read, tmp_path):
    entries = [{"bytes": BLUE, "path": "gone.jpg"}, {"bytes": None, "path": (tmp_path / "in here/red.png").as_uri()}]
    rows = [{"prompt": user("<image>a<image>"), "images": entries}, {"prompt": user("b"), "images": []}]
    assert list(map(shown, read(rows, "t.parquet"))) == [[BLUE, "a", RED], ["b"]]
    assert shown(read([{"prompt": "a", "images": [RED]}], "t.parquet")[0]) == [RED, "a"]
    assert shown(read([{"prompt": "a", "plot": entries[0]}], "t.parquet")[0]) == [BLUE, "a"]


def test_templates_keep_images_and_may_place_them(read):
    (task,) = read([{"prompt": user("a", BARE | {"image": URL})}], template="Q: {prompt}!", system="s")
    assert shown(task) == ["s", "Q: a", RED, "!"]
    assert shown(read([{"prompt": "a", "image": URL}], template="{prompt}{image}!")[0]) == ["a", RED, "!"]
    assert shown(read([{"x": "a", "image": URL}], template="{x}!")[0]) == [RED, "a!"]
    with pytest.raises(InputError, match="line 1: the template leaves out the prompt, which has an image"):
        read([{"prompt": user(BARE | {"image": URL}), "x": "a"}], template="{x}")


def test_the_column_can_be_named_or_ignored(read):
    rows = [{"prompt": "a", "meta": {"plot": "red.png", "year": 1}, "image": "gone.png"}]
    (task,) = read(rows, columns={"images": "meta.plot"})
    assert (shown(task), task.data) == ([RED, "a"], {"meta": {"year": 1}, "image": "gone.png"})
    assert read(rows, columns={"images": False})[0].prompt == "a"


@pytest.mark.slow
def test_a_hugging_face_image_column_keeps_its_bytes_under_any_name(tmp_path):
    import datasets

    kinds = {"question": datasets.Value("string"), "figure": datasets.Image(), "more": datasets.List(datasets.Image())}
    columns = {"question": ["a", "b"], "figure": [BLUE, None], "more": [[str(tmp_path / "red.png")], []]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "local/train.parquet")
    with pa.ipc.new_file(tmp_path / "t.feather", data.data.schema) as writer:
        writer.write_table(data.data.table)
    paths = [tmp_path / name for name in ("saved", "saved/*.arrow", "local/train.parquet", "t.feather")]
    for source in (*paths, data):
        first, second = rs.read_tasks(source)
        assert (shown(first), first.data, second.prompt) == ([BLUE, RED, "a"], {}, "b")
    (decoded, _) = rs.read_tasks(list(data))
    assert [rs.image(file).to_pil().getpixel((0, 0)) for file in shown(decoded)[:2]] == [
        rs.image(file).to_pil().getpixel((0, 0)) for file in (BLUE, RED)
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>", "image": "red.png"}, "has 2 placeholders for images, and the row has 1 image in"),
        ({"prompt": "<image>", "images": BOTH}, "has 1 placeholder for images, and the row has 2 images in 'images'"),
        ({"prompt": "<image>", "images": []}, "has 1 placeholder"),
        ({"prompt": "<image>"}, "has 1 placeholder"),
        ({"prompt": user(BARE)}, "has 1 placeholder"),
        ({"prompt": user(BARE | {"index": 2}), "images": BOTH}, "has the index 2"),
        ({"prompt": "<image 2>", "image_1": "red.png", "image_2": None}, "no image for <image 2>"),
        ({"prompt": "<image 1>", "images": BOTH}, "no placeholder for image 2"),
        ({"prompt": "a", "image": "gone@2x.png"}, "gone@2x.png': No such file.*`columns.images`"),
        ({"prompt": "a", "image": "cut.png"}, "cut.png': the image is damaged"),
        ({"prompt": "a", "image": "huge.png"}, "more than the limit of 10,485,760 bytes"),
        ({"prompt": "a", "images": ["large.png"] * 2}, "images take more than a task's limit of 16,777,216 bytes"),
        ({"prompt": "a", "image": "https://example.invalid/a.png"}, "is an address, and none is fetched"),
        ({"prompt": user({"type": "image_url", "image_url": "s3://bucket/a"})}, "message 1 .* is an address"),
        ({"prompt": "a", "images": [{"image": "red.png", "max_pixels": 9}]}, "`max_pixels` cannot be honoured"),
        ({"messages": [{"role": "user", "content": "a", "images": ["red.png"]}]}, "`images` beside its `content`"),
        (
            {"prompt": "a", "file_name": "red.png"},
            "'file_name' has an image, and the prompt has none. `columns.images`",
        ),
        ({"prompt": "a", "img_path": "elsewhere/1.JPG"}, "'img_path' has an image"),
        ({"prompt": "a", "extra_info": {"plot": URL}}, "'extra_info.plot' has an image"),
        ({"prompt": "<video>", "videos": [{"video": "a.mp4"}]}, "'videos' has video or audio"),
        ({"prompt": "a", "image": "red.png", "audio": "a.wav"}, "'audio' has video or audio"),
    ],
)
def test_a_bad_image_is_refused_with_its_row_or_skipped(read, tmp_path, row, cause):
    for name, size in {"large.png": 9 << 20, "huge.png": 11 << 20}.items():
        (tmp_path / name).write_bytes(RED)
        os.truncate(tmp_path / name, size)
    rows = [good := {"prompt": "a", "image": "red.png"}, row, good]
    with pytest.raises(InputError, match=f"tasks.jsonl, line 2: .*{cause}"):
        read(rows)
    assert [task.id for task in read(rows, skip_bad_rows=True)] == ["0", "2"]


def test_a_placeholder_whose_image_is_in_an_unknown_column_is_refused(read):
    with pytest.raises(InputError, match="line 1: the column 'figure' has an image"):
        read([{"prompt": "<image>", "figure": [None, "https://example.invalid/a.png"]}])


def test_a_column_that_the_question_does_not_need_is_kept(read):
    others = {"file_name": "to write.png", "thumb_img": "https://example.invalid/a.png", "video": "A title", "audio": 1}
    assert read([{"prompt": "a", **others}])[0].data == others
    assert read([{"prompt": "a", "image": URL, "file_name": "red.png"}])[0].data == {"file_name": "red.png"}
    row = {"prompt": "a", "file_name": "red.png", "audio": "a.wav"}
    assert read([row], columns={"images": False})[0].prompt == "a"
    assert shown(read([row], columns={"images": "file_name"})[0]) == [RED, "a"]


def test_a_copy_of_the_image_in_another_column_is_not_shown_as_a_second(read):
    rows = [{"prompt": "a", "image": "red.png", "decoded_image": {"bytes": RED, "path": None}}]
    with pytest.raises(InputError, match=r"2 images in 'image', 'decoded_image', and no placeholder.*`columns.images`"):
        read(rows, "t.parquet")
    assert shown(read(rows, "t.parquet", columns={"images": "decoded_image"})[0]) == [RED, "a"]


def test_a_run_of_reading_2_goes_on_without_the_rows_that_it_skipped(tmp_path, caplog):
    rows = [ROWS[name][0] for name in ("verl", "data-url", "path-in-a-part")] + [{"prompt": "a"}]
    source = SourceConfig(path=str(write_jsonl(tmp_path / "t.jsonl", rows)), skip_bad_rows=True)
    assert [task.id for task in TaskReader(source, reading=2)] == ["3"]
    assert "line 1: a new run would read this row differently (it would be a task)" in caplog.text
    assert len(list(TaskReader(source))) == 4


def test_a_sets_digest_has_the_content_of_its_images_and_not_their_names(tmp_path):
    def digest(name, **options):
        path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "a", "image": name}])
        cache = TaskCache(TaskReader(SourceConfig(path=str(path)), **options), tmp_path)
        found = cache.digest(1)
        cache.close()
        return found

    before = digest("red.png")
    assert digest("in here/red.png") == before and digest(None) == digest(None, reading=2)
    (tmp_path / "red.png").write_bytes(png("maroon"))
    assert digest("red.png") != before


def test_a_batch_size_that_is_too_large_for_the_images_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(submit, "MAX_BATCH_BYTES", 5 * len(BLUE))
    monkeypatch.setattr(submit, "_CHECKED_BYTES", len(BLUE))
    path = str(write_jsonl(tmp_path / "t.jsonl", [{"prompt": "a", "image": BOTH[1]}] * 8))
    assert len(list(submit.check_start(TaskReader(SourceConfig(path=path, batch_size=4))))) == 8
    with pytest.raises(InputError, match=r"first 5 tasks take more than a batch's limit .* lower `batch_size`"):
        submit.check_start(TaskReader(SourceConfig(path=path)))


async def test_the_feeder_queues_fewer_tasks_where_they_are_large(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(feeder, "_WINDOW_BYTES", 20 * len(BLUE))
    path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "a", "image": BOTH[1]}] * 100)
    (tmp_path / "flow.py").write_text("import asyncio\nasync def hang(task, ctx):\n    await asyncio.Future()\n")
    started = await rig(tasks={"path": path, "batch_size": 4}, workflow="flow.py:hang", runners={"slots": 1})
    planned = await eventually(Checkpoint(started.store.client, None, "explorer").read_hash)
    assert 4 <= planned["latest_iteration"] <= 6
