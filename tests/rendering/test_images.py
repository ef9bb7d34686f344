"""Images under every chat template in TRL's wheel that writes them, against the processor's own rendering."""

import json
import re

import numpy as np
import pytest

import rollstream as rs
from rollstream.config.engine import EngineConfig
from rollstream.episodes.experiences import experiences
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.images import ImageProcessor
from rollstream.rendering.renderer import load_renderer
from rollstream.wire.messages import normalize
from tests.rendering.test_templates import NAMES, REFUSED, TOOLS, family_of
from tests.support.templates import BAR, TEMPLATES, ScriptedModel, save_tokenizer, source_of
from tests.support.vision import png

pytestmark = pytest.mark.slow

PLACEHOLDERS = {
    "deepseekv4_1": f"<{BAR}deepseek_image{BAR}>",
    "gemma3": "<start_of_image>",
    "gemma4|diffusion_gemma|glm5_3_flash": "<|image|>",
    "idefics|smolvlm|llava|lfm2_2_5": "<image>",
    "mistral_(large|medium)": "[IMG]",
    "muse": "<|patch|>",
    "qwen(2_5_vl|3_vl|3_[568])": "<|image_pad|>",
}
VISION = {
    path.stem: mark
    for pattern, mark in PLACEHOLDERS.items()
    for path in TEMPLATES.glob("*.jinja")
    if re.match(pattern, path.stem) and "image" in path.read_text() and not path.stem.endswith("training")
}
DROP_A_TOOLS_IMAGE = {"gemma4", "gemma4_v3", "gemma4_v7", "gemma4_v8"}
# The processor makes an image's height 8 pixels for each token.
SMALL, TALL = rs.image(png("red", (8, 8))), rs.image(png("blue", (8, 24)))


def vision_model(folder, name, markers="", eos="</s>"):
    """Return a scripted model under this template, and a real processor that expands its placeholder."""
    import transformers as hf

    model = ScriptedModel(folder, source_of(name), markers=markers, eos=eos)
    model.inner.add_special_tokens({"additional_special_tokens": [VISION[name]]})
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, do_center_crop=False)
    processor = hf.LlavaProcessor(images, model.inner, 8, "full", source_of(name), VISION[name])
    model.tokenizer.inner = model.inner
    model.renderer.images = ImageProcessor(rs.ProcessorSpec(name), loaded=processor)
    return model, processor


def by_the_processor(processor, messages, tools=None):
    """Render and expand a conversation with transformers alone."""
    as_parts = [
        message | {"content": [{"type": "text", "text": text}]}
        if isinstance(text := message["content"], str)
        else message
        for message in normalize(messages)
    ]
    text = processor.tokenizer.apply_chat_template(as_parts, tools=tools, tokenize=False, add_generation_prompt=True)
    parts = [part for message in as_parts for part in message["content"]]
    images = [part["image"].to_pil() for part in parts if "image" in part]
    # A batch of images must have one size, so each is expanded by itself.
    first, *rest = text.split(processor.image_token)
    ids = [processor(text=processor.image_token, images=one)["input_ids"][0] for one in images]
    return first + "".join(processor.tokenizer.decode(own) + after for own, after in zip(ids, rest, strict=True))


@pytest.mark.parametrize("name", sorted(VISION))
async def test_images_from_a_user_stay_in_one_experience(name, tmp_path):
    model, processor = vision_model(tmp_path, name)
    messages = [{"role": "user", "content": [SMALL, "What is this?"]}]
    turn = await model.says(messages, "Red", reason="length")
    assert model.prompt == by_the_processor(processor, messages)

    messages = [*turn.messages, {"role": "user", "content": ["And", TALL, "this?", SMALL]}]
    turn = await model.says(messages, "Blue", reason="length")
    assert by_the_processor(processor, messages).endswith(bridge := model.text(turn.bridge_ids)) and "And" in bridge
    (experience,) = experiences(model.recorder.turns)
    assert experience.media == (SMALL, TALL, SMALL)
    assert np.count_nonzero(experience.tokens == model.renderer.images.token_id) == 1 + 3 + 1


@pytest.mark.parametrize("name", sorted(VISION.keys() & set(NAMES) - REFUSED))
async def test_an_image_from_a_tool_is_rendered_or_refused(name, tmp_path):
    family = family_of(name)
    model, _ = vision_model(tmp_path, name, " ".join(map(str, vars(family).values())), family.eos)
    messages, opening = [{"role": "user", "content": [SMALL, "Scale it."]}], family.thought.partition("THOUGHT")[0]
    is_open = model.renderer.render(messages, TOOLS).rstrip().endswith(opening.strip())
    thought = family.thought.replace("THOUGHT", "Hm.").removeprefix(opening if is_open else "")
    call = thought + family.calls.replace("CALLS", family.call.replace("N", "2"))
    turn = await model.says(messages, call, family.call_end, tools=TOOLS)

    reply = model.says([*turn.messages, {"role": "tool", "content": ["Scaled:", TALL]}], "Ok", tools=TOOLS)
    if name in DROP_A_TOOLS_IMAGE:
        with pytest.raises(PermanentError, match="for 0 of 1 image in messages with the role 'tool'"):
            await reply
        return
    bridge = model.text((await reply).bridge_ids)
    assert "Scaled:" in bridge and bridge.count(VISION[name]) == 3 and VISION[name] * 3 in bridge
    assert [experience.media for experience in experiences(model.recorder.turns)] == [(SMALL, TALL)]


async def test_text_that_spells_the_placeholder_is_refused(tmp_path):
    model, _ = vision_model(tmp_path, "smolvlm")
    with pytest.raises(PermanentError, match="1 image and 2 placeholders: take <image> out of their text"):
        await model.says([{"role": "user", "content": [SMALL, "What is in <image>?"]}], "Red")


async def test_an_image_for_a_text_model_is_refused(tmp_path):
    model = ScriptedModel(tmp_path, source_of("qwen3"))
    with pytest.raises(PermanentError, match=f"{tmp_path} is a text model, and takes no images"):
        await model.says([{"role": "user", "content": [SMALL]}], "Red")


def test_inputs_are_refused_for_a_row_whose_image_tokens_are_not_those_of_its_images(tmp_path):
    images = vision_model(tmp_path, "smolvlm")[0].renderer.images
    ids = np.array([[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0]]) * images.token_id
    pixels = images.inputs([[], [TALL, SMALL], [SMALL]], ids)["pixel_values"]
    assert pixels.shape == (3, 3, 24, 8) and np.array_equal(pixels[1], pixels[2]) and not pixels[1, :, 8:].any()
    for rows in ([[], [TALL], [SMALL]], [[], [TALL, SMALL], []]):
        with pytest.raises(PermanentError, match=r"a sequence has \d image tokens, and smolvlm expands its"):
            images.inputs(rows, ids)


def test_a_setting_that_the_processor_would_ignore_is_refused(tmp_path):
    processor = vision_model(tmp_path, "smolvlm")[1]
    with pytest.raises(InputError, match=r"processor_kwargs: m has no setting 'do_resiz': .*do_resize"):
        ImageProcessor(rs.ProcessorSpec("m", kwargs={"do_resiz": False}), loaded=processor).process(SMALL)


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    save_tokenizer(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source_of("idefics3")}))
    renderer = load_renderer(EngineConfig(model=str(tmp_path)), tmp_path)
    assert "User: Hi<end_of_utterance>" in renderer.render([{"role": "user", "content": "Hi"}])
