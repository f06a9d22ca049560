"""`convert` and `synth` write what llama.cpp loads, and quantise as well as it does."""

import importlib
import json

import gguf
import numpy as np
import pytest

from harness.llama_cpp import QUANTISED, SLOW_TO_QUANTISE
from harness.logits import EXACT_TOLERANCE, kl_divergence, random_ids
from harness.tiny_gguf import ARCHITECTURES

EVERY_KIND = [pytest.param(kind, marks=[pytest.mark.full] * (kind in SLOW_TO_QUANTISE)) for kind in QUANTISED]


@pytest.fixture
def convert(tandem, tmp_path):
    def run(source, kind, *flags):
        target = tmp_path / f"converted {kind}.gguf"
        tandem("convert", source, target, "--type", kind, *flags)
        return target

    return run


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def weights(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)


def compare_errors(source, ours, theirs, kind):
    """Over the matrices that both files hold as `kind`, decoded by the `gguf` package."""
    files = [tensors(ours), tensors(theirs)]
    squares, errors = 0, np.zeros(2)
    for name, original in source.items():
        if all(file[name].tensor_type.name == kind for file in files):
            exact = weights(original)
            squares += np.square(exact).sum()
            errors += [np.square(weights(file[name]) - exact).sum() for file in files]
    our_error, their_error = np.sqrt(errors / squares)
    print(f"{kind}: RMSE over RMS {our_error:.5f}, llama-quantize {their_error:.5f}")
    assert 0 < our_error <= 1.1 * their_error


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_weight_error_of_random_weights(convert, llama_cpp, tiny_model, tmp_path, kind):
    source = tiny_model("qwen3")
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", kind, "--pure")
    compare_errors(tensors(source), convert(source, kind, "--pure"), theirs, kind)


@pytest.mark.full
@pytest.mark.parametrize("kind", QUANTISED)
def test_weight_error_of_trained_weights(convert, llama_cpp, smollm2, tmp_path, kind):
    source = convert(smollm2, "BF16")
    # Of this model's matrices, only ffn_down has rows of whole 256-weight blocks.
    flags = ["--tensor-type", f"ffn_down={kind}"]
    if gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 32:
        flags.append("--pure")
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", kind, *flags)
    compare_errors(tensors(source), convert(source, kind, "--pure"), theirs, kind)


@pytest.mark.parametrize("kind", QUANTISED)
def test_random_blocks_expand_as_in_the_gguf_package(convert, tiny_model, kind):
    """Random bytes reach every code, scale and point of a grid, which no quantiser does."""
    source, random = convert(tiny_model("qwen3"), kind, "--pure"), np.random.default_rng(0)
    for tensor in gguf.GGUFReader(source, "r+").tensors:
        if tensor.tensor_type.name == kind:
            blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
            noise = random.integers(0, 256, blocks.shape, dtype=np.uint8)
            with np.errstate(all="ignore"):
                finite = np.isfinite(gguf.dequantize(noise, tensor.tensor_type)).all(axis=1)
            assert finite.mean() > 0.9
            blocks[finite] = noise[finite]
    expanded = tensors(convert(source, "F32"))
    assert kind in {tensor.tensor_type.name for tensor in tensors(source).values()}
    for name, tensor in tensors(source).items():
        assert np.array_equal(weights(tensor), weights(expanded[name])), name


@pytest.mark.parametrize("kind", ["F16", "BF16", *EVERY_KIND])
def test_llama_cpp_runs_every_type(convert, llama_cpp, tiny_model, kind):
    source, ids = tiny_model("qwen35moe", fused_experts=True), random_ids(8)
    result = convert(source, kind.lower(), "--pure")
    for name, tensor in tensors(result).items():
        stays_float = len(tensor.shape) == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name
        assert tensor.tensor_type.name == ("F32" if stays_float else kind), name
    expected, logits = llama_cpp.logits(source, ids), llama_cpp.logits(result, ids)
    # Unrelated logits correlate by 0; three-bit weights still leave most of the signal.
    assert np.corrcoef(expected.ravel(), logits.ravel())[0, 1] > 0.5


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "mixtral"])
def test_llama_cpp_computes_what_transformers_does_from_a_folder(convert, llama_cpp, tmp_path, architecture):
    hugging_face, ids = importlib.import_module("harness.hugging_face"), random_ids(12)
    folder = hugging_face.write(tmp_path / "folder", architecture)
    logits = llama_cpp.logits(convert(folder, "F32"), ids)
    assert np.abs(logits - hugging_face.logits(folder, ids)).max() <= EXACT_TOLERANCE


def test_sampling_settings_are_carried_over_from_a_folder_and_from_a_file(convert, tmp_path):
    folder = importlib.import_module("harness.hugging_face").write(tmp_path / "folder", "llama")
    settings = {"do_sample": True, "temperature": 0.75, "top_k": 20, "top_p": 0.875, "min_p": 0.125}
    settings |= {"repetition_penalty": 1.25, "penalty_last_n": -1, "presence_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"frequency_penalty": 0.25}))
    keys = gguf.Keys.General
    expected = {
        keys.SAMPLING_TEMP: 0.75,
        keys.SAMPLING_TOP_K: 20,
        keys.SAMPLING_TOP_P: 0.875,
        keys.SAMPLING_MIN_P: 0.125,
        keys.SAMPLING_PENALTY_REPEAT: 1.25,
        keys.SAMPLING_PENALTY_LAST_N: -1,
        "general.sampling.penalty_present": 1.5,
        "general.sampling.penalty_freq": 0.25,
    }
    first = convert(folder, "F16")
    for path in [first, convert(first, "Q4_K")]:
        fields = gguf.GGUFReader(path).fields
        assert {key: fields[key].contents() for key in fields if ".sampling." in key} == expected


def test_sampling_settings_that_cannot_apply_are_named(tandem, tmp_path):
    folder = importlib.import_module("harness.hugging_face").write(tmp_path / "folder", "llama")
    named = {"temperature": "0.7", "typical_p": 0.9, "no_repeat_ngram_size": 3, "force_words_ids": [5]}
    neutral = {"top_p": 0.5, "num_beams": 1, "bad_words_ids": [], "top_h": None, "token_healing": False}
    (folder / "generation_config.json").write_text(json.dumps(named | neutral))
    log = tandem("convert", folder, tmp_path / "model.gguf", "--type", "F32").stderr
    assert {name for name in named | neutral if f"'{name}' in " in log} == set(named)


def test_a_trained_model_answers_in_llama_cpp(convert, llama_cpp, smollm2):
    flags = ["-p", "What is the capital of France?", "-n", 12, "--temp", 0, "--jinja", "-st", "-c", 256]
    flags += ["-t", 1]
    assert "Paris" in llama_cpp.run("llama-completion", "-m", convert(smollm2, "Q4_K"), *flags).stdout


@pytest.mark.parametrize(
    ("kind", "narrow"), [("Q3_K", "Q4_0"), ("IQ3_S", "Q4_0"), ("IQ4_XS", "IQ4_NL"), ("Q4_K", "Q8_0")]
)
def test_rows_that_are_not_whole_blocks_take_another_type(convert, tiny_model, kind, narrow):
    result = tensors(convert(tiny_model("llama", width=96, ffn=80), kind, "--pure"))
    names = ["blk.0.attn_output.weight", "blk.0.attn_q.weight", "blk.0.ffn_down.weight"]
    assert [result[name].tensor_type.name for name in names] == [kind, narrow, "F16"]


@pytest.mark.parametrize(
    ("flags", "narrow"), [(["Q4_K"], "Q5_0"), (["Q5_K"], "Q5_1"), (["Q4_K", "--pure"], "Q8_0")]
)
def test_a_mix_gives_narrow_experts_the_next_finer_type(convert, tiny_model, flags, narrow):
    result = tensors(convert(tiny_model("qwen35moe", ffn=96, shared_ffn=96), *flags))
    assert {result[f"blk.0.ffn_down_{kind}.weight"].tensor_type.name for kind in ["exps", "shexp"]} == {
        narrow
    }


def test_the_result_repeats_on_any_threads_and_survives_converting_onto_itself(convert, tiny_model):
    first = convert(tiny_model("qwen3"), "Q4_K", "--threads", 1).read_bytes()
    result = convert(tiny_model("qwen3"), "Q4_K", "--threads", 5)
    assert result.read_bytes() == first
    assert convert(result, "Q4_K").read_bytes() == first


def test_writes_into_a_pipe(tandem, convert, tiny_model):
    piped = tandem("convert", tiny_model("qwen3"), "/dev/stdout", "--type", "Q8_0", text=False).stdout
    assert piped == convert(tiny_model("qwen3"), "Q8_0").read_bytes()


@pytest.mark.parametrize(("weight", "kind"), [(np.nan, "Q4_K"), (np.inf, "F32"), (1e5, "F16")])
def test_a_weight_that_cannot_be_kept_is_an_error(tandem, tiny_model, tmp_path, weight, kind):
    source, target = tmp_path / "source.gguf", tmp_path / "target.gguf"
    data = bytearray(tiny_model("qwen3").read_bytes())
    offset = tensors(tiny_model("qwen3"))["blk.1.ffn_up.weight"].data_offset
    data[offset : offset + 4] = np.float32(weight).tobytes()
    source.write_bytes(data)
    target.write_text("old")
    assert "blk.1.ffn_up.weight" in tandem("convert", source, target, "--type", kind, status=1).stderr
    assert target.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [source, target]


def test_an_unknown_type_is_wrong_usage(tandem, tmp_path):
    assert "Q4_K, Q5_K" in tandem("synth", tmp_path / "out", "--type", "Q4_K_M", status=2).stderr


@pytest.fixture(scope="module")
def synthetic(tandem, tmp_path_factory):
    path = tmp_path_factory.mktemp("synth") / "model.gguf"
    tandem("synth", path, "--layers", 4)
    yield path
    path.unlink()


def test_llama_cpp_runs_the_synthetic_model(tandem, llama_cpp, synthetic):
    text = "<|im_start|>user\nthe café<think>"
    ids = tandem.tokenize(synthetic, text)
    assert ids == llama_cpp.tokenize(synthetic, text)
    assert (ids[0], ids[-1]) == (248045, 248068)
    logits = llama_cpp.logits(synthetic, ids)
    assert logits.shape == (len(ids), 248320)
    assert np.all((logits.std(axis=1) > 2) & (logits.std(axis=1) < 3))
    assert kl_divergence(logits[:-1], logits[1:]).min() > 1, "the logits hardly depend on the token"


@pytest.mark.full
def test_the_synthetic_models_experts_are_chosen_about_evenly(llama_cpp, synthetic, tmp_path):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz   "), 6000)
    text, usage = tmp_path / "text", tmp_path / "usage.gguf"
    text.write_text("".join(letters))
    flags = ["-f", text, "-o", usage, "-c", 256, "-b", 256, "--chunks", 2, "--no-ppl", "-t", 1]
    llama_cpp.run("llama-imatrix", "-m", synthetic, *flags)
    records = tensors(usage)
    for layer in range(4):
        counts = records[f"blk.{layer}.ffn_down_exps.weight.counts"].data.ravel()
        print(f"layer {layer}: {counts.min()} to {counts.max()} uses, {counts.mean()} on average")
        assert (counts > 0).mean() > 0.95
        assert counts.max() < 5 * counts.mean()
