"""Tiny random vision models with real processors, and small images."""

import io
from pathlib import Path

from PIL import Image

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
