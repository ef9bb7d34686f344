"""The dashboard shows a group's images, and serves them only as images."""

import io

import aiohttp
import pytest
from PIL import Image

import rollstream as rs
from tests.support.browser import opened
from tests.support.scripted import user_file
from tests.support.vision import png

Image.new("RGB", (90, 60), "blue").save(_file := io.BytesIO(), "TIFF")
RED, TIFF = rs.image(png("red", (120, 80))), rs.image(_file.getvalue())
WORKFLOW = """
    import numpy as np
    import rollstream as rs
    from rollstream.wire.messages import images_in

    def flow(task, ctx):
        seen = {"role": "tool", "content": [{"type": "image", "image": task.data["zoomed"]}]}
        zoom, ok = ({"role": "assistant", "content": text} for text in ("zoom", "ok"))
        messages = [*task.messages, zoom, seen, ok]
        ids, sampled = [*b"zoom", *b"#" * 3000, *b"ok"], np.array([True] * 4 + [False] * 3000 + [True] * 2)
        return rs.Experience(
            prompt_ids=list(b"<image>" * 500 + b"Which colour?"), response_ids=ids, logprobs=-1.0 * sampled,
            mask=sampled,
            spans=[(0, 4, 0), (3004, 3006, 0)], messages=messages, media=images_in(messages), response="ok",
        )
"""


@pytest.fixture
def served(rig, dashboard, tmp_path):
    async def serve(**settings):
        user_file(tmp_path, WORKFLOW)
        started = await rig(workflow="user.py:flow", **settings)
        await started.roll(
            [rs.Task(messages=[{"role": "user", "content": [RED, "Which colour?"]}], data={"zoomed": TIFF})]
        )
        await started.roll([rs.Task(prompt="other", data={"zoomed": RED})])
        first, second = (one.position for one in await started.history.records(0) if hasattr(one, "summary"))
        return await dashboard(started), first, second

    return serve


async def test_images_are_served_by_digest_with_the_type_of_their_content(served):
    url, position, other = await served()
    async with aiohttp.ClientSession(url) as http:

        async def get(path):
            async with http.get(f"/api/{path}") as response:
                assert response.headers["X-Content-Type-Options"] == "nosniff"
                return response.status, response.content_type, await response.read()

        assert (await get(f"outcomes/{other}/images/{TIFF.digest}"))[0] == 404
        status, kind, converted = await get(f"outcomes/{position}/images/{TIFF.digest}")
        assert (status, kind) == (200, "image/png") and rs.image(
            converted
        ).to_pil().tobytes() == TIFF.to_pil().tobytes()
        assert await get(f"outcomes/{position}/images/{RED.digest}") == (200, "image/png", RED.data)
        assert (await get(f"outcomes/1/images/{'0' * 64}"))[0] == 404
        assert len((await get(f"outcomes/{position}"))[2]) < 100_000
        found = [b'"position":%d' % position in (await get(f"groups?search={word}"))[2] for word in ("colour", "image")]
        assert found == [True, False]


@pytest.mark.system
@pytest.mark.parametrize("keep_text", [True, False])
async def test_the_page_shows_images_and_counts_their_placeholders(served, keep_text):
    from playwright.async_api import expect

    url, position, _ = await served(pipeline={"keep_text": keep_text})
    async with opened(f"{url}/#group={position}") as page:
        await page.locator("#group .conversation").scroll_into_view_if_needed()
        await expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 120)
        await expect(page.locator(".conversation img").last).to_have_js_property("naturalWidth", 90)
        await expect(page.locator(".tokens.given span")).to_have_text(["#\N{MULTIPLICATION SIGN}3000 "])
        await expect(page.locator(".answer pre")).to_have_text("<image>\N{MULTIPLICATION SIGN}500 Which colour?")
