"""A tiny Llama with random weights, tied like SmolLM2's, and a tokenizer with a token for each character."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|unknown|>", "<|im_start|>", "<|im_end|>"]


def save_tiny_model(folder, seed=0, spread=0.1):
    """Save the model and its tokenizer in `folder`.

    `spread` is the weights' standard deviation. The default is large enough that other weights give other logprobs.
    """
    characters = string.ascii_lowercase + string.digits + " \n.,?+-=:"
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL[0]))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])  # One that llguidance knows.
    inner.add_special_tokens(SPECIAL)
    names = {"unk_token": SPECIAL[0], "pad_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **names).save_pretrained(folder)
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=spread,
        tie_word_embeddings=True,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def forward_logprobs(model, tokens, prompt_length, temperature=1.0):
    """Return the reference logprobs of a response: from a plain forward pass, with no cache and no batch."""
    ids = torch.tensor([[int(token) for token in tokens]])
    with torch.no_grad():
        logits = model(ids).logits[0, prompt_length - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(-1, ids[0, prompt_length:, None])[:, 0].numpy()
