"""Tiny random vision models with real processors, and small images."""

import io
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import rollstream as rs
from tests.support.conformance import ask, asking

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENS_PER_IMAGE = 4


def png(color="red", size=(32, 32)):
    """Return the file of an image of one colour."""
    Image.new("RGB", size, color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def noise(seed, width, height):
    """Return an image of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return rs.image(file.getvalue())


def byte_tokenizer(special, **settings):
    """Return a tokenizer with a token for each byte, and then for `<|im_start|>`, `<|im_end|>`, a pad and `special`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|pad|>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|pad|>", **settings)


def tiny_llava(folder, seed=0, initializer_range=0.2):
    """Save a LLaVA with random weights, for which each image is `TOKENS_PER_IMAGE` tokens. Returns its folder."""
    import torch
    import transformers as hf

    tokenizer = byte_tokenizer(["<image>"])
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **settings).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["initializer_range"] = initializer_range
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        text_config=hf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1024, **sizes, **ids),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=TOKENS_PER_IMAGE,
        vision_feature_layer=-1,
    )
    torch.manual_seed(seed)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return Path(folder)


@contextmanager
def without_video_processors():
    """Let processors load without their part for videos, which needs torchvision. Qwen-VL's have one."""
    from transformers import ProcessorMixin

    listed = ProcessorMixin.get_attributes.__func__
    attributes = classmethod(lambda cls: [name for name in listed(cls) if name != "video_processor"])
    with mock.patch.object(ProcessorMixin, "get_attributes", attributes):
        yield


def tiny_vision_model(folder, family, seed=0):
    """Save a model of one of `FAMILIES` with random weights, and its processor. Returns its folder.

    Those of Qwen load only `without_video_processors`.
    """
    if family == "llava":
        return tiny_llava(folder, seed)
    import torch
    import transformers as hf

    with without_video_processors():
        processor, settings = FAMILIES[family](hf, family)
        processor.chat_template = TEMPLATE.replace("<image>", image_markup(processor))
        processor.save_pretrained(folder)
    tokenizer = processor.tokenizer
    text = _SIZES | {"num_key_value_heads": 1, "max_position_embeddings": 1024, "vocab_size": len(tokenizer)}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    settings["text_config"] = text | settings.get("text_config", {})
    config = hf.AutoConfig.for_model(family, initializer_range=0.2, pad_token_id=tokenizer.pad_token_id, **settings)
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # Its projection starts as zeros, which would hide the images.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    return Path(folder)


def image_markup(processor):
    """Return what the family's chat template writes for an image."""
    return (
        "<|vision_start|><|image_pad|><|vision_end|>" if "Qwen" in type(processor).__name__ else processor.image_token
    )


_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES["initializer_range"] = 0.2
_TOWER = _SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
_SQUARE = {"height": 16, "width": 16}


def _idefics3(hf, family):
    """An image is split into tiles of four tokens, whose number depends on its shape."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = byte_tokenizer(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles])
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    settings = {"vision_config": dict(_TOWER), "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=4), settings | {"text_config": {"model_type": "llama"}}


def _gemma3(hf, family):
    """An image's tokens attend to each other in both directions. The first layer has a short sliding window."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = byte_tokenizer(list(named.values()), extra_special_tokens=named)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    text = {"head_dim": 32, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    settings = {"text_config": text, "vision_config": dict(_TOWER), "mm_tokens_per_image": 4, **ids}
    return hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=_SQUARE), tokenizer, image_seq_length=4), settings


def _paligemma(hf, family):
    """Its whole prompt attends in both directions, which its processor marks with `token_type_ids`."""
    tokenizer = byte_tokenizer(["<image>", "<bos>"], bos_token="<bos>")
    images = hf.SiglipImageProcessorPil(size=_SQUARE, image_seq_length=16)
    settings = {"text_config": {"model_type": "gemma", "head_dim": 32}, "vision_config": dict(_TOWER)}
    settings |= {"image_token_index": tokenizer.convert_tokens_to_ids("<image>"), "projection_dim": 64}
    return hf.PaliGemmaProcessor(images, tokenizer), settings


def _qwen(hf, family):
    """An image has a token for each 8 by 8 pixels, with M-RoPE positions."""
    named = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = byte_tokenizer([f"<|{token}|>" for token in named.values()])
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in named.items()}
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 64 * 64})
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"patch_size": 4, "embed_dim": 64, "initializer_range": 0.2}
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}}
    if family.startswith("qwen2"):
        processor = hf.Qwen2VLProcessor if family == "qwen2_vl" else hf.Qwen2_5_VLProcessor
        tower |= {"fullatt_block_indexes": [], "window_size": 16}
    else:
        processor, text["head_dim"] = hf.Qwen3VLProcessor, 32
        text["rope_parameters"]["mrope_interleaved"] = True  # transformers assumes this, and vLLM reads it.
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    if family == "qwen3_5":  # With linear attention, only the samples of one prompt share a batch.
        text |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return processor(images, tokenizer), {"text_config": text, "vision_config": tower, **ids}


FAMILIES = {"idefics3": _idefics3, "smolvlm": _idefics3, "gemma3": _gemma3, "paligemma": _paligemma}
FAMILIES |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _qwen)


class VisionReference:
    """A model with its transformers processor, which is given each conversation's images together."""

    def __init__(self, folder, family="llava", seed=0):
        from transformers import AutoProcessor

        from tests.support.tiny import load_tiny_model

        self.folder = tiny_vision_model(folder, family, seed)
        self.model, self.processor = load_tiny_model(folder), AutoProcessor.from_pretrained(folder)
        self.image_token = self.model.config.image_token_id

    def processed(self, text, media):
        images = [[one.to_pil() for one in media]] if media else None
        return self.processor(
            text=[text.replace("@", image_markup(self.processor))], images=images, return_tensors="pt"
        )

    def ask(self, text, *media, before=None, **settings):
        """Return a request for a text with `@` for each image. It follows `before`, a request and its reply."""
        prompt = self.processed(text, media)["input_ids"][0].numpy().astype(np.int32)
        if before:
            prompt, media = np.concatenate([before[0].prompt, before[1].ids, prompt]), before[0].media + media
        return asking(ask(prompt, **settings), media=media)

    def logits(self, tokens, media):
        import torch

        tokens = torch.tensor(np.array([tokens])).long()
        inputs = dict(self.processed("@" * len(media), media)) if media else {}
        inputs |= {name: (tokens == self.image_token).long() for name in inputs if name.endswith("token_type_ids")}
        with torch.no_grad():
            return self.model(**inputs | {"input_ids": tokens, "attention_mask": None}, use_cache=False).logits[0]

    def gaps(self, request, reply):
        logits = self.logits([*request.prompt, *reply.ids], request.media)[len(request.prompt) - 1 : -1]
        logits = logits / (request.sampling.temperature or 1)
        logits[:, self.image_token] = -np.inf
        return np.abs(logits.log_softmax(-1).numpy()[np.arange(len(reply)), reply.ids] - reply.logprobs)
