"""Images: what is accepted, the pixels that they give, their parts in messages, and how they are stored."""

import base64
import io
import os
import pickle

import numpy as np
import pytest
from PIL import Image

import rollstream as rs
from rollstream.errors import FormatError, InputError
from rollstream.util import formats
from rollstream.wire import decode_group, encode_group
from rollstream.wire.codec import decode_task, encode_task
from rollstream.wire.media import MAX_IMAGE_BYTES
from rollstream.wire.messages import images_in, labelled_text, normalize
from tests.support.vision import png

RED, BLUE = rs.image(png("red")), rs.image(png("blue"))


def saved(picture, kind, **settings):
    picture.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def noise(seed, size=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8))


def content_of(*parts, role="user"):
    return normalize([{"role": role, "content": list(parts)}])[0]["content"]


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif", "bmp", "tiff"])
def test_an_image_keeps_the_bytes_of_its_file_however_it_is_given(kind, tmp_path):
    (path := tmp_path / "a b.dat").write_bytes(data := saved(noise(0), kind))
    wrapped = "data:image/png;base64," + base64.encodebytes(data).decode()
    given = [rs.image(source) for source in (path, str(path), data, bytearray(data), wrapped, rs.image(data).data_url)]
    assert {(one.data, one.mime_type) for one in given} == {(data, f"image/{kind}")}
    assert pickle.loads(pickle.dumps(given[0])) == given[1] != RED


def test_a_pil_image_is_stored_without_loss():
    assert np.array_equal(rs.image(noise(0)).to_pil(), noise(0))


def test_a_photo_that_outgrows_the_limit_as_a_png_is_refused_with_that_cause(monkeypatch):
    monkeypatch.setattr("rollstream.wire.media.MAX_IMAGE_BYTES", 50)
    with pytest.raises(InputError, match=r"stored as a PNG.*give a photo as its JPEG's path"):
        rs.image(Image.new("RGB", (32, 32)))


def test_the_model_sees_an_image_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert rs.image(saved(Image.new("RGB", (40, 10)), "jpeg", exif=turned)).to_pil().size == (10, 40)
    for picture, kind, color in (
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "png", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 0x8000), "png", (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", (255, 0, 0)),
    ):
        assert rs.image(saved(picture, kind)).to_pil().getpixel((0, 0)) == rs.image(picture).to_pil().getpixel((0, 0))
        assert rs.image(saved(picture, kind)).to_pil().getpixel((0, 0)) == color


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "no PNG, JPEG"),
        (b"<svg></svg>", "no PNG, JPEG.*it starts b'<svg"),
        (saved(noise(0), "eps"), "no PNG, JPEG"),
        (saved(noise(0), "png")[:4000], "damaged.*truncated"),
        (saved(noise(0), "jpeg")[:1500], "damaged.*truncated"),
        (saved(noise(0), "gif", save_all=True, append_images=[noise(1)]), "several frames"),
        (saved(Image.new("F", (4, 4)), "tiff"), "32-bit values"),
        (saved(Image.new("1", (8000, 7000)), "png"), "8000 x 7000 pixels; the limit is 50,000,000"),
        (RED.data + bytes(MAX_IMAGE_BYTES), "more than the limit of 10,485,760 bytes"),
        ("data:image/png,abc", "must be in base64"),
        ("data:image/png;base64,a!", "not valid base64"),
        ("https://example.invalid/a.png", "is an address, and none is fetched"),
        ("missing.png", "cannot read 'missing.png': No such file"),
        (".", "it is not a file"),
        (3, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_image_is_refused_with_the_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        rs.image(source)


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="it is not a file"):
        rs.image(tmp_path / "pipe.png")


@pytest.mark.parametrize(
    "part",
    [
        RED,
        {"type": "image", "image": RED},
        {"type": "image", "url": RED.data_url, "text": None},
        {"image": {"bytes": RED.data, "path": "red.png"}},
        {"type": "image_url", "image_url": {"url": RED.data_url, "detail": "auto"}},
        {"type": "input_image", "image_url": RED.data_url},
        {"type": "image", "image": RED.data, "text": ""},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED.data_url[22:]}},
    ],
)
def test_each_form_of_an_image_part_gives_the_same_message(part):
    content = content_of("a", {"type": "text", "text": "b"}, part, "", BLUE)
    assert content == [{"type": "text", "text": "ab"}, *({"type": "image", "image": one} for one in (RED, BLUE))]
    assert content_of(*content) == content and labelled_text(content, "<image>") == "ab<image><image>"
    assert images_in([{"content": "text"}, {"content": content}]) == (RED, BLUE)


def test_a_message_opens_no_file_and_drops_no_setting(tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    for part, cause in (
        ({"type": "image", "image": str(path)}, "is not opened or fetched"),
        ({"type": "image_url", "image_url": {"url": path.as_uri()}}, "is not opened or fetched"),
        ({"type": "image"}, "holds no image"),
        ({"type": "image", "image": RED, "max_pixels": 100}, "`max_pixels` cannot be honoured"),
        ({"type": "image_url", "image_url": {"url": RED.data_url, "detail": "low"}}, "`detail` cannot be honoured"),
        ({"type": "video", "video": b""}, "only text and images"),
    ):
        with pytest.raises(InputError, match=f"message 1 has .*{cause}"):
            content_of(part)
    with pytest.raises(InputError, match="is an assistant's and has an image"):
        content_of(RED, role="assistant")
    with pytest.raises(InputError, match="message 1 has `images` beside its `content`"):
        normalize([{"role": "user", "content": "a", "images": [RED]}])


def test_a_group_stores_each_image_once_as_its_original_bytes():
    first, second = (saved(noise(seed), "jpeg") for seed in range(2))
    part = {"type": "image_url", "image_url": {"url": rs.image(first).data_url}}
    task = decode_task(encode_task(rs.Task(messages=[{"role": "user", "content": [part, "What?"]}], n=8)))

    def sample(number):
        messages = normalize([*task.messages, {"role": "tool", "content": [rs.image(bytearray(second))]}])
        arrays = {"prompt_ids": [1], "response_ids": [2], "logprobs": [0]}
        return rs.Experience(**arrays, sample=number, messages=messages, media=images_in(messages))

    payload = encode_group(rs.Group(batch_id="b", task=task, experiences=list(map(sample, range(8)))))
    assert payload.count(first) == payload.count(second) == 1 and len(payload) < len(first + second) + 2500
    group = decode_group(payload)
    assert all([one.data for one in each.media] == [first, second] for each in group.experiences)
    assert group.task.messages[0]["content"][0]["image"] is group.experiences[7].media[0]
    assert group.experiences[3].messages == sample(3).messages


def test_a_task_with_a_broken_image_is_refused_by_its_id():
    part = {"type": "image", "image": RED.data[:60]}
    with pytest.raises(InputError, match="task 'q7': the image is damaged"):
        encode_task(rs.Task(id="q7", messages=[{"role": "user", "content": [part]}]))


@pytest.mark.parametrize(
    "fields", [{"media": (RED,)}, {"input_arrays": {"a": np.ones(1)}}, {"sampling": rs.Sampling(top_logprobs=1)}]
)
def test_a_release_that_would_drop_the_new_fields_refuses_the_payload(fields, monkeypatch):
    def payload(**fields):
        experience = rs.Experience(prompt_ids=[1], response_ids=[2], logprobs=[0], **fields)
        return encode_group(rs.Group(batch_id="b", task=rs.Task(prompt="q"), experiences=[experience]))

    monkeypatch.setattr(formats, "PAYLOAD", formats.Format(3))
    assert decode_group(payload()).experiences and decode_task(encode_task(rs.Task(prompt="q"))).prompt == "q"
    with pytest.raises(FormatError, match="format 4"):
        decode_group(payload(**fields))
    with pytest.raises(FormatError, match="format 4"):
        decode_task(encode_task(rs.Task(prompt="q", data={"target": RED})))
