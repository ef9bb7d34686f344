"""`batch["media"]`: each sequence gets, in any batch, the logits that it gets alone from the model's own processor."""

import shutil

import msgspec
import numpy as np
import pytest

import rollstream as rs
from rollstream.client.forward import logprob_gap
from rollstream.client.step import Step
from rollstream.errors import InputError, PermanentError
from tests.support.vision import FAMILIES, image_markup, png, tiny_llava, tiny_vision_model, without_video_processors

pytestmark = pytest.mark.slow

ROWS = [("a<image>b", ["red"]), ("no picture", []), ("<image>, then <image>?", ["blue", "green"]), ("<image>", ["red"])]


class Vision:
    """A model, with experiences of `ROWS` and the logits of each by itself."""

    def __init__(self, name):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(name)
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.experiences, self.logits = [], []
        for text, colours in ROWS:
            media = tuple(rs.image(png(colour, (20 + 9 * len(colour), 32))) for colour in colours)
            images = {"images": [[one.to_pil() for one in media]]} if media else {}
            text = text.replace("<image>", image_markup(self.processor)) + " yes, it is"
            inputs = self.processor(text=[text], return_tensors="pt", **images)
            self.logits.append(self.model(**inputs).logits[0])
            ids, spec = inputs["input_ids"][0].numpy(), rs.ProcessorSpec(str(name)) if media else None
            fields = {"prompt_ids": ids[:-3], "response_ids": ids[-3:], "logprobs": [-1, -2, -3]}
            self.experiences.append(rs.Experience(**fields, media=media, processor=spec))

    def gap(self, batch, experiences=None):
        """Return the largest gap between the logits of a batch and those of its experiences alone."""
        import torch

        layout = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids") if name in batch}
        logits = self.model(**layout, **batch["media"], use_cache=False).logits
        logits = logits[batch["attention_mask"] == 1] if "attention_mask" in batch else logits[0]
        alone = [self.logits[self.experiences.index(one)] for one in experiences or self.experiences]
        return float((logits - torch.cat(alone)).abs().max())


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return Vision(tiny_llava(tmp_path_factory.mktemp("llava")))


def step_of(experiences):
    return Step(1, [rs.Group(batch_id="b", task=rs.Task(), experiences=experiences)], print)


def changed(experiences, **fields):
    return [msgspec.structs.replace(one, **fields) if one.media else one for one in experiences]


@pytest.mark.parametrize("packed", [False, True])
def test_rows_with_and_without_images_get_their_own_logits_in_batches_and_micro_batches(llava, packed):
    step = step_of(llava.experiences)
    batch = step.to_torch(packed=packed)
    assert llava.gap(batch) < 1e-4
    assert llava.gap(rs.collate(step.groups, packed=packed)) < 1e-4
    parts = step.micro_batches(55, packed=packed)
    assert len(parts) > 1
    assert all(llava.gap(part.to_torch(), part.experiences) < 1e-4 for part in parts)
    np.testing.assert_equal(
        step.to_numpy(packed=packed)["media"], {"pixel_values": batch["media"]["pixel_values"].numpy()}
    )
    batch["media"]["pixel_values"] = batch["media"]["pixel_values"].roll(1, 0)
    assert llava.gap(batch) > 0.1


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "paligemma"])
def test_each_family_gets_its_own_logits_padded_and_is_right_or_refused_packed(family, tmp_path):
    with without_video_processors():
        vision = Vision(tiny_vision_model(tmp_path, family))
        assert vision.gap(rs.collate(vision.experiences)) < 1e-3
        if family.startswith(("qwen", "gemma3")):
            with pytest.raises(InputError, match="cannot be packed"):
                rs.collate(vision.experiences, packed=True)
        else:
            assert vision.gap(rs.collate(vision.experiences, packed=True)) < 1e-3


def test_a_text_batch_lists_only_tensors_and_every_value_of_any_batch_moves_to_a_device(llava):
    import torch

    text = rs.collate(llava.experiences[1:2])
    assert text["media"] == {} == text["media"].to("meta") and all(map(torch.is_tensor, text.values()))
    with pytest.raises(KeyError):
        text["pixels"]
    moved = {name: value.to("meta") for name, value in rs.collate(llava.experiences).items()}
    for batch in (moved, rs.collate(llava.experiences, device="meta")):
        assert (
            batch["media"]["pixel_values"].is_meta and batch["media"].image_token_id == llava.processor.image_token_id
        )


def test_a_trainer_that_lacks_the_named_folder_passes_its_own_processor(llava, tmp_path):
    elsewhere = changed(llava.experiences, processor=rs.ProcessorSpec(str(tmp_path / "gone")))
    for experiences in (elsewhere, changed(llava.experiences, processor=None)):
        with pytest.raises(InputError, match="processor="):
            rs.collate(experiences)
    mixed = elsewhere[:2] + llava.experiences[2:]
    with pytest.raises(InputError, match="images for both"):
        rs.collate(mixed)
    assert llava.gap(step_of(mixed).to_torch(processor=llava.processor)) < 1e-4
    raw = changed(llava.experiences, processor=rs.ProcessorSpec("gone", None, {"do_normalize": False}))
    assert rs.collate(raw, processor=llava.processor)["media"]["pixel_values"].min() == 0
    with pytest.raises(InputError, match="images for both"):
        rs.collate(raw + llava.experiences, processor=llava.processor)


def test_the_code_of_a_processor_that_an_experience_names_is_not_run(llava, tmp_path):
    folder = shutil.copytree(llava.experiences[0].processor.name, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    (folder / "processor_config.json").write_text(
        '{"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}'
    )
    with pytest.raises(InputError, match="processor="):
        rs.collate(changed(llava.experiences, processor=rs.ProcessorSpec(str(folder))))
    assert not (tmp_path / "ran").exists()


def test_padding_with_the_image_token_and_images_in_the_wrong_row_are_refused(llava):
    with pytest.raises(InputError, match="is the model's image token"):
        rs.collate(llava.experiences, pad_id=llava.processor.image_token_id)
    one, _, two, _ = llava.experiences
    for packed in (False, True):
        with pytest.raises(PermanentError, match="has 4 image tokens"):
            rs.collate(changed([one], media=two.media) + changed([two], media=one.media), packed=packed)


def test_a_mismatch_names_images_and_routes_only_where_the_batch_has_them(llava, caplog, monkeypatch):
    text = llava.experiences[1]
    routed = msgspec.structs.replace(text, input_arrays={"routed_experts": np.zeros((len(text.tokens) - 1, 1, 1))})
    for experiences, causes in [
        (llava.experiences, (True, False)),
        ([routed], (False, True)),
        ([text], (False, False)),
    ]:
        monkeypatch.setattr(logprob_gap, "_warned_at", {})
        batch = rs.collate(experiences)
        assert rs.mismatch([batch], [batch["logprobs"] - 1], on_policy=True)["mismatch/warning"]
        assert ('batch["media"]' in caplog.messages[-1], "replay_routes" in caplog.messages[-1]) == causes
