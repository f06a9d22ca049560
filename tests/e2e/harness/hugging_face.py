"""Transformers as an independent reference, and as the writer of tiny random Hugging Face folders."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from harness.vocabulary import CHATML, CONTROL_TOKENS, byte_pair_encoding

VOCABULARY = 512

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_NEXT = {
    "linear_num_key_heads": 3,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 9,
    "shared_expert_intermediate_size": 96,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_WINDOWS = ["sliding_attention", "sliding_attention", "full_attention"]
_GEMMA = _UNEVEN | {"hidden_size": 96, "num_hidden_layers": 3, "layer_types": _WINDOWS, "sliding_window": 9}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 20, "rope_parameters": _GEMMA3_ROPE}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 6.0, "hidden_size_per_layer_input": 0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
}
_GEMMA4_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": _WINDOWS * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "truncate": False,
}
_GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 9}
_GLIMMER = _GEMMA | {
    "num_hidden_layers": 5,  # The global layers are counted from the last.
    "layer_types": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "output_multiplier": 0.7,
    "final_logit_softcapping": 6.0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Transformers' model type, and the settings.
_MODELS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {**_UNEVEN, "sliding_window": None}),
    "mixtral": ("mixtral", {**_UNEVEN, "num_local_experts": 12, "num_experts_per_tok": 2}),
    "mistral3": ("ministral3", {**_UNEVEN, "rope_parameters": MINISTRAL_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3moe": ("qwen3_moe", {**_EXPERTS, "head_dim": 64, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 96}),
    "qwen3next": ("qwen3_next", _HYBRID | _EXPERTS | _UNEVEN | _NEXT),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA | _KEYS_AS_VALUES | {"global_head_dim": 512}),
    "gemma4_experts": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES | _GEMMA4_EXPERTS),
    "gemma4_small": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL),
    "gpt-oss": ("gpt_oss", _UNEVEN | _GPT_OSS | {"rope_parameters": GPT_OSS_ROPE}),
    "muse-glimmer": ("muse_glimmer_text", _GLIMMER),
}


def _save_tokenizer(folder):
    tokens, merges = byte_pair_encoding(VOCABULARY)
    ids = {token: i for i, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=ids, merges=merges, eos_token="<|im_end|>", extra_special_tokens=CONTROL_TOKENS
    )
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)


def _randomise(model):
    """Transformers starts norms and biases at constants, and matrices too small for mistakes to show."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, -0.5)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-1, 1)
        elif name.endswith("gate_up_proj_bias"):
            parameter.normal_(std=4)  # So that gpt-oss's clamps bite.
        elif parameter.dim() == 1:
            parameter.add_(torch.rand_like(parameter) - 0.5)
        else:
            gain = 2.5 if "lm_head" in name or "embed_tokens" in name else 1
            parameter.normal_(std=gain / parameter.shape[-1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)


def write(folder, architecture, *, vision=False, dtype="float32", save=None, **settings):
    """Saves a seeded model. `vision` wraps it as the published ones are, beside a vision tower."""
    model_type, defaults = _MODELS[architecture]
    settings = copy.deepcopy(_DENSE | defaults | settings)
    torch.manual_seed(0)
    if vision and "stral" in model_type:
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Mistral3Config(
            text_config=settings | {"model_type": model_type},
            vision_config=tower | {"model_type": "pixtral"},
            tie_word_embeddings=settings.get("tie_word_embeddings", False),
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif vision and "gemma" in model_type:
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
        config = transformers.AutoConfig.for_model(
            model_type.removesuffix("_text"), text_config=settings, vision_config=tower
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif "glimmer" in model_type:  # It has no class for text alone.
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.MuseGlimmerConfig(
            text_config=settings, vision_config=tower, out_hidden_size=128, projector_hidden_size=32
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif vision:
        tower = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 128,
        }
        config = transformers.AutoConfig.for_model(
            model_type.removesuffix("_text"), text_config=settings, vision_config=tower
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **settings)
        )
    with torch.no_grad():
        _randomise(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **(save or {}))
    _save_tokenizer(folder)
    return folder


def logits(folder, ids, **options):
    """One row per id, computed in float32 from what is stored in `folder`."""
    has_vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(
        folder, **{"dtype": torch.float32, "attn_implementation": "eager"} | options
    )
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


class _OnlyFloat64(torch.overrides.TorchFunctionMode):
    """Whatever a model's dtype, Transformers asks for float32 in norms, softmax and RoPE's angles."""

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def float64_logits(folder: Path, ids: list[int]) -> np.ndarray:
    """As `logits`, in float64 throughout. The rounding of float32 angles grows with the position."""
    with _OnlyFloat64():
        return logits(folder, ids, dtype=torch.float64, experts_implementation="eager")


def chat_ids(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def greedy_reply(folder, question, limit):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.tensor([chat_ids(folder, question)])
    reply = model.generate(prompt, do_sample=False, max_new_tokens=limit)[0, prompt.shape[1] :]
    return transformers.AutoTokenizer.from_pretrained(folder).decode(reply, skip_special_tokens=True)
