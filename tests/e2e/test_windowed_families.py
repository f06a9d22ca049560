"""Gemma 3, Gemma 4, gpt-oss and Muse Glimmer: their logits, their files and what is refused."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import safetensors.numpy

from harness import hugging_face
from harness.edited_gguf import EditedGguf
from harness.logits import EXACT_TOLERANCE, FAST_KL_RATIO, assert_exact, kl_divergence, random_ids
from harness.server import Server

MODELS = ["gemma3", "gemma4", "gemma4_experts", "gemma4_small", "gpt-oss", "muse-glimmer"]
IDS = random_ids(70)  # Over seven windows, and into a second page.
TP = ["--dies", "cpu:2", "--scheme", "tp"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: hugging_face.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def expected(folder):
    return functools.cache(lambda name: hugging_face.logits(folder(name), IDS))


@pytest.fixture(scope="module")
def converted(tandem, folder, tmp_path_factory):
    @functools.cache
    def convert(name):
        path = tmp_path_factory.mktemp("gguf") / "m.gguf"
        tandem("convert", folder(name), path, "--type", "F32")
        return path

    return convert


def error(tandem, model, reference, *flags):
    return np.abs(tandem.logits(model, IDS, "--math", "exact", *(flags or TP)) - reference).max()


def refusal(tandem, model, *flags):
    return tandem("plan", model, *(flags or TP), status=1).stderr


def with_config(source, target, change):
    """A copy of a folder. `change` edits the settings of its language model."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    change(config.get("text_config", config))
    (target / "config.json").write_text(json.dumps(config))
    return target


@pytest.mark.parametrize("name", MODELS)
def test_every_scheme_matches_transformers(tandem, folder, expected, dies, name):
    assert_exact(tandem, folder(name), IDS, dies, expected(name))
    for scheme in ["layer", "stream --stream-share 0.4"]:
        flags = ["--dies", dies, "--scheme", *scheme.split(), "--prefill", 45, "--chunk", 20]
        assert error(tandem, folder(name), expected(name), *flags) <= EXACT_TOLERANCE, flags


@pytest.mark.parametrize("name", MODELS)
def test_uneven_shares_match_transformers(tandem, folder, expected, name):
    for flags in [
        "cpu:6 --scheme layer",
        "cpu:2 --scheme stream --stream-share 0.4 --layer-split 2,1",
        "cpu:4 --scheme tp --tp-size 2 --layer-split 2,1",
        "cpu:8 --scheme tp --tp-size 8",  # Some dies have no heads, or no channels.
    ]:
        flags = ["--dies", *flags.split(), "--threads", 8, "--prefill", 45, "--chunk", 20]
        assert error(tandem, folder(name), expected(name), *flags) <= EXACT_TOLERANCE, flags


@pytest.mark.parametrize("name", MODELS)
def test_a_long_text_matches_transformers_in_float64(tandem, folder, dies, name):
    """In float32, Transformers is itself 2e-3 off for gemma4_small, whose scores are not scaled."""
    ids = random_ids(300)
    assert_exact(tandem, folder(name), ids, dies, hugging_face.float64_logits(folder(name), ids))


@pytest.mark.parametrize("name", MODELS)
def test_rings_change_no_bit(tandem, folder, name):
    """With the smaller chunk a ring has 128 positions. With the larger, the pool holds the whole text."""
    flags = ["--math", "exact", *TP, "--prefill", 200, "--ctx", 300, "--chunk"]
    rings, pool = (tandem.logits(folder(name), random_ids(300), *flags, chunk) for chunk in [20, 300])
    np.testing.assert_array_equal(rings, pool)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"vision": True, "dtype": "bfloat16"}),
        ("gemma3", {"final_logit_softcapping": 4.0}),
        ("gemma4_small", {"vision": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("muse-glimmer", {"dtype": "bfloat16", "qk_scale_factor": 2.0, "rms_norm_eps": 0.01}),
        ("muse-glimmer", {"rope_parameters": hugging_face.GPT_OSS_ROPE | {"truncate": True}}),
    ],
)
def test_other_classes(tandem, tmp_path, name, options):
    model = hugging_face.write(tmp_path, name, **options)
    reference = hugging_face.logits(model, IDS)
    for flags in [TP, ["--dies", "cpu:3", "--scheme", "layer", "--threads", 3]]:
        assert error(tandem, model, reference, *flags) <= EXACT_TOLERANCE


def test_heads_of_512_match_transformers(tandem, tmp_path, dies):
    model = hugging_face.write(tmp_path, "gemma4_unified")
    assert_exact(tandem, model, IDS, dies, hugging_face.logits(model, IDS))


def test_settings_as_they_were_published(tandem, folder, expected, tmp_path):
    def gemma3(config):
        for key in ["rope_parameters", "layer_types", "_sliding_window_pattern", "tie_word_embeddings"]:
            del config[key]
        config |= {"rope_theta": 1e4, "rope_local_base_freq": 100.0, "sliding_window_pattern": 3}
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}

    def gemma4(config):
        del config["per_layer_config"]
        config |= {"global_head_dim": 64, "num_global_key_value_heads": 1}

    def gpt_oss(config):
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")

    def glimmer(config):
        for key in ["layer_types", "layer_rope_theta", "qk_scale_factor", "post_norm_eps"]:
            del config[key]

    changes = {"gemma3": gemma3, "gemma4": gemma4, "gpt-oss": gpt_oss, "muse-glimmer": glimmer}
    for name, change in changes.items():
        model = with_config(folder(name), tmp_path / name, change)
        assert error(tandem, model, expected(name)) <= EXACT_TOLERANCE, name


@pytest.mark.parametrize(
    ("name", "rope"),
    [("gemma4", None), ("gpt-oss", None), ("gpt-oss", hugging_face.GPT_OSS_ROPE | {"truncate": None})],
)
def test_a_null_means_what_it_does_to_transformers(tandem, folder, tmp_path, name, rope):
    model = with_config(folder(name), tmp_path, lambda config: config.update(rope_parameters=rope))
    assert error(tandem, model, hugging_face.logits(model, IDS)) <= EXACT_TOLERANCE


@pytest.mark.parametrize(("name", "fault"), [("gemma4", "is missing"), ("gemma4_small", "is present")])
def test_values_that_contradict_the_config_are_named(tandem, folder, tmp_path, name, fault):
    def flip(config):
        config["attention_k_eq_v"] = not config["attention_k_eq_v"]

    errors = refusal(tandem, with_config(folder(name), tmp_path, flip))
    assert f"2.self_attn.v_proj.weight' {fault}, which does not fit attention_k_eq_v" in errors


@pytest.mark.parametrize("name", MODELS)
def test_converted_and_planned(tandem, folder, converted, expected, tmp_path, name):
    assert error(tandem, converted(name), expected(name)) <= EXACT_TOLERANCE
    tandem("convert", folder(name), tmp_path / "q8.gguf", "--type", "Q8_0")
    tensors = gguf.GGUFReader(tmp_path / "q8.gguf").tensors
    assert {t.tensor_type.name for t in tensors if t.name.endswith(".bias")} <= {"F32"}

    # From config.json alone come the tensors that the weights have.
    tandem("synth", tmp_path / "like.gguf", "--like", folder(name) / "config.json", "--type", "Q8_0")
    like = gguf.GGUFReader(tmp_path / "like.gguf").tensors
    listed, stored = ({t.name: (*t.shape, t.tensor_type) for t in one} for one in [like, tensors])
    assert listed == stored
    tandem(
        "ab", tmp_path / "like.gguf", "--dies", "cpu:2", "-n", 4, "--rounds", 2
    )  # It fails if the schemes differ.


@pytest.mark.parametrize("name", ["gemma3", "gemma4_experts", "gemma4_small", "gpt-oss"])
def test_llama_cpp_reads_a_converted_file_alike(tandem, llama_cpp, tmp_path, dies, name):
    """The settings are ones that llama.cpp follows. Its GELU is a table of halves, so Gemma is only near."""
    options = {
        "gemma3": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
        "gpt-oss": {"rope_parameters": hugging_face.GPT_OSS_ROPE | {"truncate": True}},
    }
    model = tmp_path / "m.gguf"
    tandem("convert", hugging_face.write(tmp_path, name, **options.get(name, {})), model, "--type", "F32")
    errors = np.abs(tandem.logits(model, IDS, "--math", "exact", *TP) - llama_cpp.logits(model, IDS))
    print(f"largest error {errors.max():.2g}, median {np.median(errors.max(axis=1)):.2g}")
    assert errors.max() <= EXACT_TOLERANCE if name == "gpt-oss" else np.median(errors.max(axis=1)) < 0.03

    # Quantised, and under the default math, it is as close as llama.cpp to what those weights give exactly.
    tandem("convert", model, model, "--type", "Q8_0")
    ids = IDS + random_ids(530)  # So many that chance does not decide the median.
    exact = tandem.logits(llama_cpp.expand(model, tmp_path / "expanded.gguf"), ids, "--math", "exact", *TP)
    assert error(tandem, model, exact[:70]) <= EXACT_TOLERANCE
    ours, theirs = (
        np.median(kl_divergence(exact, fast))
        for fast in [
            tandem.logits(model, ids, "--dies", dies, "--scheme", "tp"),
            llama_cpp.logits(model, ids, exact=False),
        ]
    )
    print(f"KL {ours:.3g}, llama.cpp's {theirs:.3g}")
    assert ours <= FAST_KL_RATIO * theirs


@pytest.mark.parametrize(
    ("name", "grown"),
    [
        ("gemma3", ["up_proj"]),
        ("gemma4", ["up_proj"]),
        ("gpt-oss", ["embed_tokens", "o_proj", "down_proj"]),
    ],
)
def test_the_default_math_takes_what_overflows_f16(tandem, tmp_path, dies, name, grown):
    """Gemma's feed-forward grows, and gpt-oss's residual. The norms that follow take that back.

    Every token takes all experts: a near tie, which any rounding may break, would drown what is measured.
    """
    all_experts = {"num_local_experts": 4, "num_experts_per_tok": 4} if name == "gpt-oss" else {}
    small = hugging_face.write(tmp_path / "small", name, **all_experts)
    large = shutil.copytree(small, tmp_path / "large")
    tensors = safetensors.numpy.load_file(large / "model.safetensors")
    tensors |= {key: 2**15 * value for key, value in tensors.items() if any(part in key for part in grown)}
    safetensors.numpy.save_file(tensors, large / "model.safetensors", {"format": "pt"})
    assert not np.isfinite(hugging_face.logits(large, IDS, dtype="float16")).all()

    def divergence(source, kind):
        model, ids = tmp_path / "m.gguf", random_ids(300)
        tandem("convert", source, model, "--type", kind)
        fast = tandem.logits(model, ids, "--dies", dies, "--scheme", "tp", "--prefill", 150)
        by_token = kl_divergence(tandem.logits(model, ids, "--math", "exact", *TP), fast)
        return np.median(by_token.reshape(2, 150), axis=1)

    for kind in ["Q8_0", "F16"]:
        usual, overflowing = divergence(small, kind), divergence(large, kind)
        print(f"{kind}: KL in prefill and decode {overflowing}, usually {usual}")
        assert (overflowing <= 2 * usual).all()


def test_a_gemma_3_file_of_62_layers_has_the_27bs_scale(tandem, tmp_path):
    sizes = {"num_hidden_layers": 62, "layer_types": None, "hidden_size": 48, "intermediate_size": 32}
    source = hugging_face.write(tmp_path, "gemma3", query_pre_attn_scalar=48 // 6, **sizes)
    tandem("convert", source, tmp_path / "m.gguf", "--type", "F32")
    model = EditedGguf(tmp_path / "m.gguf")
    del model.keys["gemma3.attention.scale"]
    assert error(tandem, model.save(tmp_path / "m"), hugging_face.logits(source, IDS)) <= EXACT_TOLERANCE


def test_gpt_oss_in_mxfp4(tandem, folder, tmp_path):
    """Transformers' own unpacking of the bytes gives the floats that it then runs."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    packed = with_config(folder("gpt-oss"), tmp_path / "packed", lambda config: config.update(quantization))
    plain = shutil.copytree(folder("gpt-oss"), tmp_path / "plain")
    floats = safetensors.numpy.load_file(plain / "model.safetensors")
    tensors, random = dict(floats), np.random.default_rng(0)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, cols, rows = tensors.pop(name).shape
        blocks = tensors[name + "_blocks"] = random.integers(
            256, size=(experts, rows, cols // 32, 16), dtype="u1"
        )
        scales = tensors[name + "_scales"] = random.integers(120, 123, size=blocks.shape[:-1], dtype="u1")
        unpacked = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
        floats[name] = unpacked.contiguous().numpy()
    safetensors.numpy.save_file(floats, plain / "model.safetensors", {"format": "pt"})
    safetensors.numpy.save_file(tensors, packed / "model.safetensors")
    reference = hugging_face.logits(plain, IDS)
    assert_exact(tandem, packed, IDS, "cpu:2", reference)

    tandem("convert", packed, tmp_path / "m.gguf", "--type", "Q8_0")
    stored = {t.name: t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}["blk.1.ffn_up_exps.weight"]
    weights = gguf.quants.dequantize(stored.data, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(weights, floats["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT)

    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    safetensors.numpy.save_file(tensors, packed / "model.safetensors")
    assert "the scales that fit tensor 'model.layers.0.mlp.experts.down" in refusal(tandem, packed)


@pytest.mark.parametrize("types", [("Q4_0", "Q8_0"), ("Q8_0", "Q8_0"), ("MXFP4", "F16")], ids="-".join)
def test_glimmers_queries_and_gates_may_have_any_types(tandem, converted, tmp_path, dies, types):
    """The reference is the same weights as floats, which are held to Transformers above."""
    mixed, floats = (EditedGguf(converted("muse-glimmer")) for _ in range(2))
    for name, weights in list(floats.tensors.items()):
        for role, label in zip(["attn_q.weight", "attn_gate.weight"], types, strict=True):
            if name.endswith(role):
                kind = gguf.GGMLQuantizationType[label]
                mixed.tensors[name] = (gguf.quants.quantize(weights, kind), kind)
                floats.tensors[name] = gguf.quants.dequantize(*mixed.tensors[name])
    reference = tandem.logits(floats.save(tmp_path / "floats"), IDS, "--math", "exact", *TP)
    model = mixed.save(tmp_path / "mixed")
    assert_exact(tandem, model, IDS, dies, reference)
    flags = ["--dies", dies, "--scheme", "stream", "--stream-share", 0.4, "--prefill", 45]
    assert error(tandem, model, reference, *flags) <= EXACT_TOLERANCE


def test_a_glimmer_file_is_laid_out_as_llama_cpps(tandem, tmp_path):
    """Those have a period for the windows, the gain in the queries' norm, and rotated pairs side by side."""
    source = hugging_face.write(tmp_path, "muse-glimmer", num_hidden_layers=4)
    tandem("convert", source, tmp_path / "m.gguf", "--type", "F32")
    model = EditedGguf(tmp_path / "m.gguf")
    stored = safetensors.numpy.load_file(source / "model.safetensors")
    layer = "model.language_model.layers.3."
    for name, wanted in {
        "output_norm": stored["model.language_model.norm.weight"],
        "blk.3.post_ffw_norm": stored[layer + "post_feedforward_layernorm.weight"] + 1,
        "blk.3.attn_q_norm": np.full(32, 3.87, "f4"),
        "blk.3.attn_gate": stored[layer + "self_attn.gate_proj.weight"],
        "blk.3.attn_q": stored[layer + "self_attn.q_proj.weight"].reshape(6, 2, 16, 96).swapaxes(1, 2),
    }.items():
        np.testing.assert_array_equal(model.tensors[name + ".weight"].ravel(), wanted.ravel(), name)
    model.keys["muse-glimmer.attention.sliding_window_pattern"] = 4
    assert error(tandem, model.save(tmp_path / "m"), hugging_face.logits(source, IDS)) <= EXACT_TOLERANCE


def test_glimmers_embeddings_lack_the_logits_scale(tandem, converted, tmp_path):
    def embedding(scale):
        model = EditedGguf(converted("muse-glimmer"))
        model.keys |= {"muse-glimmer.logit_scale": scale, "muse-glimmer.pooling_type": 3}
        with Server(tandem.path, model.save(tmp_path / "m"), *TP) as server:
            return server.ask("/api/embeddings", {"prompt": "abc"}).json()["embedding"]

    np.testing.assert_allclose(embedding(0.2), embedding(1.0), rtol=1e-5)


def renamed(names, *pairs):
    return {functools.reduce(lambda name, pair: name.replace(*pair), pairs, k): v for k, v in names.items()}


def test_ollamas_files(tandem, converted, expected, tmp_path):
    gemma3 = EditedGguf(converted("gemma3"))
    gemma3.keys = renamed(gemma3.keys, ("freq_base_swa", "local.freq_base"), ("e.freq", "e.global.freq"))
    for key in ["rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"]:
        del gemma3.keys["gemma3." + key]
    gemma3.keys["gemma3.mm.tokens_per_image"] = 256
    gemma3.keys["tokenizer.ggml.tokens"].append("<image_soft_token>")
    gemma3.keys["tokenizer.ggml.token_type"].append(4)

    gemma4 = EditedGguf(converted("gemma4_experts"))
    gemma4.tensors = renamed(gemma4.tensors, ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))
    gemma4.tensors["a.conv1d.0.weight"] = np.ones((2, 32), "f4")
    for block in ["blk.0.", "blk.2."]:
        halves = [gemma4.tensors.pop(f"{block}ffn_{half}_exps.weight") for half in ["gate", "up"]]
        gemma4.tensors[block + "ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)

    oss = EditedGguf(converted("gpt-oss"))
    for key in ["rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"]:
        del oss.keys["gpt-oss." + key]
    oss.keys = renamed(oss.keys, ("gpt-oss", "gptoss"))
    oss.keys |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    names = [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")]
    oss.tensors = renamed(oss.tensors, *names)

    for name, model in [("gemma3", gemma3), ("gemma4_experts", gemma4), ("gpt-oss", oss)]:
        path = model.save(tmp_path / name)
        assert error(tandem, path, expected(name)) <= EXACT_TOLERANCE, name
        assert tandem.tokenize(path, "ab") == tandem.tokenize(converted(name), "ab")

    small = EditedGguf(converted("gemma3"))
    small.keys.pop("gemma3.final_logit_softcapping", None)
    uncapped = tandem.logits(small.save(tmp_path / "uncapped"), IDS[:4], *TP)
    small.keys |= {"gemma3.final_logit_softcapping": 30.0, "tokenizer.ggml.add_padding_token": False}
    np.testing.assert_array_equal(tandem.logits(small.save(tmp_path / "1b"), IDS[:4], *TP), uncapped)


def test_a_card_takes_heads_of_512_and_names_those_that_it_cannot(tandem, folder, tmp_path):
    def with_heads(length):
        def change(config):
            del config["per_layer_config"]
            config |= {"global_head_dim": length, "num_global_key_value_heads": 1}

        return with_config(folder("gemma4"), tmp_path / str(length), change) / "config.json"

    assert "The model fits" in tandem("plan", with_heads(512), "--profile", "k80").stdout
    errors = refusal(tandem, with_heads(132), "--profile", "k80")
    assert [text for text in ["a multiple of 8", "--dies cpu:2"] if text not in errors] == []


def test_a_plan_counts_the_second_embedding(tandem, folder, tmp_path):
    config = json.loads((folder("gemma4_small") / "config.json").read_text())
    config |= {"vocab_size": 1 << 16, "hidden_size_per_layer_input": 256}  # With 6 layers, 384 MiB.
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--dies", "cpu:1", "--ctx", 64, "--die-memory"]
    assert "The model fits" in tandem("plan", tmp_path, *flags, "500MiB").stdout
    assert "does not fit" in refusal(tandem, tmp_path, *flags, "300MiB")


def test_what_is_not_followed_is_named(tandem, folder, converted, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    for name, changes, named in [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "silu"}, "'silu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": yarn}}, "'yarn' in its sliding_attention"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 4.0}}, "final_logit_softcapping"),
        ("gemma3", {"layer_types": ["full_attention"]}, "fewer layer_types"),
        ("gemma4", {"rope_parameters": {"full_attention": yarn}}, "'yarn'"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "layers of one kind differ"),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 64}}}, "'intermediate_size'"),
        ("gemma4", {"num_kv_shared_layers": 1}, "shared_kv_layers"),
        ("gpt-oss", {"attention_bias": False}, "attention_bias"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("muse-glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("muse-glimmer", {"layer_rope_theta": [100.0] * 5}, "layer_rope_theta"),
        ("muse-glimmer", {"layer_rope_theta": [0, 100.0, 50.0, 100.0, 0]}, "layer_rope_theta"),
        ("muse-glimmer", {"layer_rope_theta": None, "layer_types": ["full_attention"] * 5}, "layer_rope"),
        ("muse-glimmer", {"hidden_activation": "gelu"}, "'gelu'"),
        ("muse-glimmer", {"attention_bias": True}, "attention_bias"),
    ]:
        config = json.loads((folder(name) / "config.json").read_text())
        config.get("text_config", config).update(changes)
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert named in refusal(tandem, tmp_path)
    for name, key, value in [
        ("gemma3", "attention.shared_kv_layers", 1),
        ("gemma4", "attention.head_count_kv", [3, 3]),
        ("gemma4", "attention.sliding_window", 0),
        ("gpt-oss", "attention.sliding_window", 0),
        ("gpt-oss", "final_logit_softcapping", 30.0),
        ("gpt-oss", "logit_scale", 0.5),
        ("muse-glimmer", "logit_scale", 0.0),
        ("muse-glimmer", "attention.sliding_window", 0),
        ("muse-glimmer", "attention.scale", 1.0),
        ("muse-glimmer", "attention.rope_pattern", [True] * 5),
        ("muse-glimmer", "rope.freq_base_swa", 5.0),
    ]:
        model = EditedGguf(converted(name))
        model.keys[f"{name}.{key}"] = value
        assert f"'{key}'" in refusal(tandem, model.save(tmp_path / "m"))


@pytest.mark.parametrize("name", ["gemma4_experts", "gemma4_small", "gpt-oss", "muse-glimmer"])
def test_batches_reuse_and_drafts_change_no_logprob(tandem, folder, name):
    """Each reply is scored by Transformers. A bias makes it repeat itself, so that there are drafts."""

    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 30, "temperature": 0, "logprobs": 0}
        body["logit_bias"] = dict.fromkeys(digits, 100)
        return server.ask("/v1/completions", body).json()

    digits = tandem.tokenize(folder(name), "01")[-2:]
    prompts = [IDS + random_ids(count) for count in [3, 4, 10, 25]]
    with Server(tandem.path, folder(name), *TP, "--math", "exact", "--draft-tokens", 4) as server:
        alone = complete(prompts[0])  # Beside others, a reply with logprobs gets no drafts.
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = [alone, *pool.map(complete, prompts[1:])]
    assert alone["timings"]["draft_n_accepted"] > 0
    assert min(answer["timings"]["cache_n"] for answer in answers[1:]) >= 64
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs = answer["choices"][0]["logprobs"]
        tokens = [digits[int(token)] for token in logprobs["tokens"]]
        logits = hugging_face.logits(folder(name), prompt + tokens)[len(prompt) - 1 : -1]
        reference = logits[range(30), tokens] - np.log(np.exp(logits).sum(axis=1))
        assert np.abs(reference - logprobs["token_logprobs"]).max() <= EXACT_TOLERANCE


def test_suppressed_tokens_are_never_written(tandem, folder, tmp_path):
    model = shutil.copytree(folder("gemma4"), tmp_path / "model")
    kept = tandem.tokenize(model, "7")[-1:]
    banned = [token for token in range(hugging_face.VOCABULARY) if token not in kept]
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    tandem("convert", model, tmp_path / "m.gguf", "--type", "F32")
    assert tandem("run", tmp_path / "m.gguf", "-p", "Hi", "-n", 5, *TP).stdout.strip() == "77777"
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [-1]}))
    assert "must be a list of token ids" in tandem("run", model, "-p", "Hi", "-n", 1, *TP).stderr
