"""Tiny mixtures of experts, and a way to see which experts ran that trusts no index."""

from contextlib import ExitStack, contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny import _TEXT, save_tiny_tokenizer

EXPERTS, TOP_K, LAYERS = 8, 2, 3
"""`LAYERS` is the number of layers that have experts."""

_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_DEEPSEEK = _LATENT | {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_DEEPSEEK |= {"first_k_dense_replace": 1, "num_hidden_layers": LAYERS + 1, "num_key_value_heads": 2}
_GEMMA4 = {"enable_moe_block": True, "top_k_experts": TOP_K, "hidden_size_per_layer_input": 0, "global_head_dim": 32}
_LONGCAT = {"n_routed_experts": EXPERTS, "zero_expert_num": 4, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16}
SETTINGS = {
    "qwen3_moe": {"num_experts": EXPERTS, "norm_topk_prob": True, "head_dim": 32},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32, "sliding_window": 16},
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "gemma4_text": {"num_experts": EXPERTS, "head_dim": 32, "sliding_window": 16} | _GEMMA4,
    "phimoe": {"num_local_experts": EXPERTS},
    "longcat_flash": _LATENT | _LONGCAT,
    "llama4_text": {"num_local_experts": EXPERTS, "head_dim": 32, "intermediate_size_mlp": 64},
}


def tiny_moe(family="qwen3_moe", seed=0, **settings):
    shared = {"num_hidden_layers": LAYERS, "num_experts_per_tok": TOP_K, "initializer_range": 0.1}
    shared |= {"moe_intermediate_size": 32, "intermediate_size": 32}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_TEXT | shared | SETTINGS[family] | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
    return model


def save_tiny_moe(folder, family="qwen3_moe", seed=0, **settings):
    save_tiny_tokenizer(folder)
    tiny_moe(family, seed, **settings).save_pretrained(folder)
    return folder


@contextmanager
def mixtures(model):
    """Yield a list that gets each layer's weight for each expert, as `[tokens, EXPERTS]`, in every forward pass.

    The weights are solved for: they are the mixture of all the experts' outputs that gives the layer's output.
    """
    found = []

    @torch.no_grad()
    def solve(experts, args, output):
        ones = torch.ones(len(args[0]), 1, dtype=args[0].dtype)
        alone = torch.stack([experts.forward(args[0], ones.long() * index, ones) for index in range(EXPERTS)], -1)
        found.append(torch.linalg.lstsq(alone.double(), output.double()[..., None]).solution[..., 0].float())

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Experts"):
                hooks.enter_context(module.register_forward_hook(solve))
        yield found


def experts_run(model, input_ids, **inputs):
    """Return a forward pass's logits, and its routes as `[rows, width, layers, TOP_K]`, each in ascending order."""
    with mixtures(model) as found, torch.no_grad():
        logits = model(input_ids=input_ids, use_cache=False, **inputs).logits
    return logits, torch.stack(found, 1).topk(TOP_K).indices.sort().values.unflatten(0, input_ids.shape)
