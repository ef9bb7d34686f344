"""Tiny models with random weights, and a tokenizer with a token for each character."""

import copy
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|unknown|>", "<|im_start|>", "<|im_end|>"]

_TEXT = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Every token goes to every expert, so that rounding cannot change a route.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 48, "head_dim": 32}
_QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_QWEN3_TEXT = {"head_dim": 32, "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0, "mrope_interleaved": True}}

# Each name's model type, whether its output layer is tied, and its further settings for text and for images.
ARCHITECTURES = {
    "tied": ("llama", True, {}, None),  # Like SmolLM2.
    "tied_with_head": ("llama", True, {}, None),  # Its checkpoint holds `lm_head.weight` too.
    "dense": ("qwen2", False, {}, None),  # It has biases.
    "moe": ("qwen3_moe", False, _EXPERTS, None),  # Its experts are fused in memory, and apart on disk.
    "fused_moe": ("qwen3_moe", False, _EXPERTS, None),  # Its experts are fused on disk too.
    "gemma3_vlm": ("gemma3", True, {"head_dim": 32}, _SIGLIP | {"image_size": 28, "patch_size": 14}),
    "qwen2_5_vl": ("qwen2_5_vl", True, {"rope_parameters": _MROPE}, _QWEN_TOWER | {"fullatt_block_indexes": [0]}),
    "qwen3_5": ("qwen3_5", False, _QWEN3_TEXT | _LINEAR_ATTENTION, _QWEN_TOWER | {"num_position_embeddings": 16}),
}


def save_tiny_tokenizer(folder):
    characters = string.ascii_lowercase + string.digits + " \n.,?+-=:"
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL[0]))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])  # One that llguidance knows.
    inner.add_special_tokens(SPECIAL)
    names = {"unk_token": SPECIAL[0], "pad_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **names).save_pretrained(folder)


def save_tiny_model(folder, seed=0, spread=0.1, architecture="tied", dtype="float32"):
    """Save one of `ARCHITECTURES` and its tokenizer in `folder`.

    `spread` is the weights' standard deviation. The default is large enough that other weights give other logprobs.
    """
    save_tiny_tokenizer(folder)
    model_type, tied, text, vision = ARCHITECTURES[architecture]
    shared = {"initializer_range": spread, "tie_word_embeddings": tied}
    settings = copy.deepcopy(_TEXT | text | shared)
    if vision:
        settings = {"text_config": settings, "vision_config": dict(vision)} | shared
    if model_type == "gemma3":
        settings["mm_tokens_per_image"] = 4
    config = AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    model = _auto_class(config).from_config(config).to(getattr(torch, dtype))
    model.save_pretrained(folder, save_original_format=architecture != "fused_moe")
    if architecture == "tied_with_head":
        tensors = load_file(path := f"{folder}/model.safetensors")
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path, {"format": "pt"})
    return folder


def load_tiny_model(folder, dtype="float32"):
    """Load a model as a trainer would, with its vision tower if it has one."""
    return _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype).eval()


def _auto_class(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def with_lora(model, targets=None, rank=4, **settings):
    """Wrap a model in a peft LoRA whose scaling is 2. It changes nothing until it is perturbed.

    By default it is on some linear layers of the language model, among them only a part of each set that vLLM fuses.
    """
    import peft

    names = ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "out_proj")
    targets = targets or [name for name, _ in model.named_modules() if name.endswith(names) and "vis" not in name]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, **settings)
    return peft.get_peft_model(model, config).eval()


def perturb(model, seed, share=1.0, spread=0.1):
    """Add noise to this share of the values of each trainable tensor, in place, as training would. Returns `model`."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                chosen = torch.rand(tensor.shape, generator=random) < share
                tensor += (chosen * spread * torch.randn(tensor.shape, generator=random)).to(tensor)
    return model


def forward_logprobs(model, tokens, prompt_length, temperature=1.0):
    """Return the reference logprobs of a response: from a plain forward pass, with no cache and no batch."""
    ids = torch.tensor([[int(token) for token in tokens]])
    with torch.no_grad():
        logits = model(ids).logits[0, prompt_length - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(-1, ids[0, prompt_length:, None])[:, 0].numpy()
