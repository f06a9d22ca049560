"""What is particular to some families: older layouts, Ollama's names, and limits on the context."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from harness import hugging_face
from harness.edited_gguf import EditedGguf
from harness.llama_cpp import LlamaCpp
from harness.logits import EXACT_TOLERANCE, random_ids
from harness.program import Tandem

TinyModel = Callable[..., Path]
IDS = random_ids(20)
MIXTRAL = {"experts": 12, "experts_used": 2, "ffn": 64}


def exact(tandem: Tandem, model: Path, *flags: object, ids: list[int] = IDS) -> np.ndarray:
    return tandem.logits(model, ids, "--math", "exact", *(flags or ["--dies", "cpu:2", "--scheme", "tp"]))


def refusal(tandem: Tandem, model: Path, *flags: object) -> str:
    return tandem("run", model, "-p", "Hi", "-n", 1, "--dies", "cpu:1", *flags, status=1).stderr


@pytest.mark.parametrize("architecture", ["llama", "mistral3", "qwen3next"])
def test_the_other_schemes(tandem: Tandem, tiny_model: TinyModel, architecture: str) -> None:
    model = tiny_model(architecture, **(MIXTRAL if architecture == "llama" else {}))
    expected = exact(tandem, model, "--dies", "cpu:1")
    for scheme in [["layer"], ["stream", "--stream-share", 0.4]]:
        logits = exact(tandem, model, "--dies", "cpu:2", "--prefill", 8, "--scheme", *scheme)
        assert np.abs(logits - expected).max() <= EXACT_TOLERANCE


def test_mixtral_with_a_tensor_for_each_expert(tandem: Tandem, tiny_model: TinyModel, tmp_path: Path) -> None:
    stacked = tiny_model("llama", **MIXTRAL)
    model = EditedGguf(stacked)
    for name in [name for name in model.tensors if "_exps" in name]:
        experts = reversed(list(enumerate(model.tensors.pop(name))))
        model.tensors |= {name.replace("_exps", f".{number}"): expert for number, expert in experts}
    np.testing.assert_array_equal(exact(tandem, model.save(tmp_path / "m")), exact(tandem, stacked))

    model.tensors["blk.1.ffn_up.3.weight"] = model.tensors["blk.1.ffn_up.3.weight"].astype("f2")
    assert "'blk.1.ffn_up.3.weight' that differs" in refusal(tandem, model.save(tmp_path / "m"))
    del model.tensors["blk.1.ffn_up.3.weight"]
    assert "lacks the expert before 'blk.1.ffn_up.4.weight'" in refusal(tandem, model.save(tmp_path / "m"))


def test_an_early_qwen3_next_file(
    tandem: Tandem, llama_cpp: LlamaCpp, tiny_model: TinyModel, tmp_path: Path
) -> None:
    model = EditedGguf(tiny_model("qwen3next"))
    for block in ["blk.0.", "blk.2."]:
        parts = [model.tensors.pop(block + name) for name in ["attn_qkv.weight", "attn_gate.weight"]]
        model.tensors[block + "ssm_in.weight"] = np.concatenate(parts)  # Random, so any order will do.
    path = model.save(tmp_path / "m")
    assert np.abs(exact(tandem, path) - llama_cpp.logits(path, IDS)).max() <= EXACT_TOLERANCE


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("qwen35", "ssm.v_head_reordered", False),
        ("qwen3next", "ssm.v_head_reordered", True),
        ("qwen3next", "expert_weights_norm", False),
        ("qwen3moe", "expert_gating_func", 2),
        ("mistral3", "rope.scaling.yarn_truncate", False),
        ("mistral3", "rope.scaling.mscale", 0.7),
    ],
)
def test_a_setting_that_is_not_followed_is_named(
    tandem: Tandem, tiny_model: TinyModel, tmp_path: Path, architecture: str, key: str, value: object
) -> None:
    model = EditedGguf(tiny_model(architecture))
    model.keys[f"{architecture}.{key}"] = value
    assert f"'{key}' changes the output" in refusal(tandem, model.save(tmp_path / "m"))


def test_neutral_settings_pass(tandem: Tandem, tiny_model: TinyModel) -> None:
    neutral = {
        "final_logit_softcapping": 0.0,
        "logit_scale": 1,
        "attention.scale": 0.125,
        "attention.causal": True,
    }
    model = tiny_model("llama", metadata={f"llama.{key}": value for key, value in neutral.items()})
    np.testing.assert_array_equal(exact(tandem, model), exact(tandem, tiny_model("llama")))


def test_ollamas_ministral(tandem: Tandem, tiny_model: TinyModel, tmp_path: Path) -> None:
    usual = tiny_model("mistral3")
    model = EditedGguf(usual)
    del (
        model.keys["mistral3.rope.scaling.yarn_log_multiplier"],
        model.keys["mistral3.attention.temperature_scale"],
    )
    own = {".mscale": 1.0, ".mscale_all_dim": 1.0, ".beta_fast": 32.0, ".beta_slow": 1.0, "_beta": 0.1}
    model.keys |= {f"mistral3.rope.scaling{key}": value for key, value in own.items()}
    model.keys["tokenizer.ggml.pre"] = "default"
    model.tensors["v.patch_conv.weight"] = np.ones((2, 32), "f4")
    path = model.save(tmp_path / "m")
    ids = random_ids(270)  # Its queries grow from 256 on.
    np.testing.assert_array_equal(exact(tandem, path, ids=ids), exact(tandem, usual, ids=ids))
    assert tandem.tokenize(path, "aB ab") == tandem.tokenize(usual, "aB ab")


def test_ministrals_queries_grow_past_its_original_length(tandem: Tandem, tmp_path: Path, dies: str) -> None:
    folder, ids = hugging_face.write(tmp_path / "folder", "mistral3"), random_ids(280)
    expected = hugging_face.logits(folder, ids)
    tandem("convert", folder, tmp_path / "m.gguf", "--type", "F32")
    flags = ["--dies", dies, "--math", "exact", "--prefill", 250]
    for model in [folder, tmp_path / "m.gguf"]:
        assert np.abs(tandem.logits(model, ids, *flags) - expected).max() <= EXACT_TOLERANCE
    level = EditedGguf(tmp_path / "m.gguf")
    del level.keys["mistral3.attention.temperature_scale"]
    errors = np.abs(tandem.logits(level.save(tmp_path / "level"), ids, *flags) - expected).max(axis=1)
    assert errors[:128].max() <= EXACT_TOLERANCE < errors[128:].min()


@pytest.mark.parametrize(
    ("architecture", "settings", "named"),
    [
        ("mistral", {"sliding_window": 128}, "sliding_window"),
        (
            "qwen2",
            {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 1},
            "sliding_window",
        ),
    ],
)
def test_a_context_is_exact_up_to_its_limit_and_refused_beyond(
    tandem: Tandem, tmp_path: Path, architecture: str, settings: dict[str, object], named: str
) -> None:
    folder, ids = hugging_face.write(tmp_path / "folder", architecture, **settings), random_ids(128)
    assert np.abs(exact(tandem, folder, ids=ids) - hugging_face.logits(folder, ids)).max() <= EXACT_TOLERANCE
    tandem("convert", folder, tmp_path / "m.gguf", "--type", "F16")
    for model in [folder, tmp_path / "m.gguf"]:
        errors = refusal(tandem, model, "--ctx", 129)
        assert named in errors
        assert "--ctx 128 or less" in errors
    assert "tandem's limit for this model is 128" in tandem("plan", folder, "--dies", "cpu:1").stderr


def test_a_config_that_is_not_followed_is_named(tandem: Tandem, tmp_path: Path) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = sizes | {
        "model_type": "llama",
        "vocab_size": 512,
        "max_position_embeddings": 1024,
        "dtype": "float16",
    }
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    rope = hugging_face.MINISTRAL_ROPE
    for changes, named in [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_activation": "gelu_pytorch_tanh"}, "'gelu_pytorch_tanh'"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["chunked_attention"]}, "'chunked_attention'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters for each kind"),
        ({"rope_parameters": rope}, "mscale_all_dim"),
        ({"model_type": "ministral3", "rope_parameters": rope | {"mscale": 0.5}}, "mscale"),
        ({"model_type": "qwen3_moe", **experts}, "norm_topk_prob"),
        ({"model_type": "mistral3", "text_config": plain | {"model_type": "mistral4"}}, "'mistral4'"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(plain | changes))
        assert named in tandem("plan", tmp_path, "--profile", "k80", status=1).stderr
