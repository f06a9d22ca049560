"""tandem computes what llama.cpp computes from the same GGUF file."""

import gguf
import numpy as np
import pytest

from harness.llama_cpp import QUANTISED, SLOW_TO_QUANTISE
from harness.logits import FAST_KL_RATIO, assert_exact, every_way, kl_divergence, random_ids
from harness.tiny_gguf import ARCHITECTURES, shape_of

# Shapes that two dies cannot share evenly, or that take a path of their own.
AWKWARD = {
    "nine_heads_tied": ("llama", {"width": 576, "heads": 9, "kv_heads": 3, "tied": True}),
    "mixtral": ("llama", {"experts": 8, "experts_used": 2, "heads": 6, "kv_heads": 3}),
    "one_kv_head": ("qwen2", {"kv_heads": 1}),
    "odd_vocabulary": ("qwen3", {"vocabulary": 1021, "ffn": 352}),
    "three_block_experts": ("qwen3moe", {"ffn": 768, "experts": 4, "experts_used": 2}),
    "odd_key_heads": ("qwen35", {"key_heads": 3, "value_heads": 9, "heads": 6}),
    "many_experts": ("qwen35moe", {"experts": 256, "experts_used": 8, "ffn": 64, "layers": 2}),
    "wide_heads": ("qwen35moe", {"head_size": 256, "layers": 4, "attention_every": 4, "key_heads": 2}),
}

# llama-quantize's name for a file, and the types that its matrices must then have.
PURE = {kind: {kind} for kind in ["F16", "BF16", *QUANTISED]}
MIXED = {"Q3_K_M": {"Q3_K", "Q4_K", "Q5_K", "Q6_K"}, "Q4_K_M": {"Q4_K", "Q6_K"}}

# Long enough that no few tokens decide a mean divergence.
PROSE = (
    "The Tesla K80 has two dies on one board, joined by a PCIe switch. When both work on the same token, "
    "each reads half of the weights, so the answer comes sooner. My neighbour bought one last winter for "
    "the price of a good dinner. It arrived without a fan, wrapped in old newspaper, and he spent a weekend "
    "building a duct out of cardboard and tape. By Sunday evening the machine was louder than his vacuum "
    "cleaner, and the cat had moved to the kitchen. He says that he does not mind, because the cellar has "
    "never been so warm, and he has finally learnt how a computer multiplies a matrix by a vector."
)


def quantised_cases():
    """Every type on the architecture that has every op, and a mixed file of each. The rest are slow tests."""
    for architecture in ARCHITECTURES:
        for kind in PURE | MIXED:
            quick = (architecture == "qwen35moe" and kind not in SLOW_TO_QUANTISE) or kind == "Q3_K_M"
            marks = [] if quick else [pytest.mark.full]
            yield pytest.param((architecture, kind), id=f"{architecture}-{kind}", marks=marks)


def assert_fast_math_is_as_close_as_llama_cpp(tandem, llama_cpp, model, ids, dies, exact, has_experts):
    # Any rounding now and then flips a near tie between experts, and those few tokens would rule a mean.
    typical = np.median if has_experts else np.mean
    theirs = typical(kl_divergence(exact, llama_cpp.logits(model, ids, exact=False)))
    for flags, logits in every_way(tandem, model, ids, dies, "fast"):
        ours = typical(kl_divergence(exact, logits))
        print(f"{flags}: KL {ours:.3g}, llama.cpp's {theirs:.3g}")
        assert ours <= FAST_KL_RATIO * theirs, flags


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32(tandem, llama_cpp, tiny_model, dies, architecture):
    model, ids = tiny_model(architecture), random_ids(96)
    exact = llama_cpp.logits(model, ids)
    assert_exact(tandem, model, ids, dies, exact)
    has_experts = shape_of(architecture).experts > 0
    assert_fast_math_is_as_close_as_llama_cpp(tandem, llama_cpp, model, ids, dies, exact, has_experts)


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_shapes(tandem, llama_cpp, tiny_model, dies, case):
    architecture, options = AWKWARD[case]
    model, ids = tiny_model(architecture, **options), random_ids(37)
    assert_exact(tandem, model, ids, dies, llama_cpp.logits(model, ids))


def test_a_prompt_of_several_chunks(tandem, llama_cpp, tiny_model, dies):
    model = tiny_model("qwen35moe", layers=2, ffn=64, shared_ffn=64, key_heads=2, value_heads=4)
    ids = random_ids(1100)
    assert_exact(tandem, model, ids, dies, llama_cpp.logits(model, ids))


@pytest.mark.parametrize("case", list(quantised_cases()))
def test_quantised(tandem, llama_cpp, tiny_model, tmp_path, dies, case):
    architecture, kind = case
    if not dies.startswith("cpu") and architecture != "qwen35moe" and kind != "Q3_K_M":
        pytest.skip("a GPU starts too slowly for every pair of type and architecture")
    flags = ["--pure"] if kind in PURE else []
    model = llama_cpp.quantize(tiny_model(architecture), tmp_path / "model.gguf", kind, *flags)
    assert {t.tensor_type.name for t in gguf.GGUFReader(model).tensors} == {"F32", *(PURE | MIXED)[kind]}

    ids = random_ids(96)
    exact = llama_cpp.logits(llama_cpp.expand(model, tmp_path / "expanded.gguf"), ids)
    assert_exact(tandem, model, ids[:24], dies, exact[:24])
    has_experts = shape_of(architecture).experts > 0
    assert_fast_math_is_as_close_as_llama_cpp(tandem, llama_cpp, model, ids, dies, exact, has_experts)


@pytest.mark.parametrize("kind", SLOW_TO_QUANTISE)
def test_quantised_by_convert(tandem, llama_cpp, tiny_model, tmp_path, dies, kind):
    model, ids = tmp_path / "model.gguf", random_ids(24)
    tandem("convert", tiny_model("qwen3"), model, "--type", kind, "--pure")
    assert {t.tensor_type.name for t in gguf.GGUFReader(model).tensors} == {"F32", kind}
    exact = llama_cpp.logits(llama_cpp.expand(model, tmp_path / "expanded.gguf"), ids)
    assert_exact(tandem, model, ids, dies, exact)


@pytest.mark.parametrize("kind", ["Q8_0", pytest.param("Q3_K", marks=pytest.mark.full)])
def test_a_trained_model_quantised(tandem, llama_cpp, smollm2, tmp_path, dies, kind):
    """Trained activations have outliers, which fast arithmetic must survive and random ones lack."""
    model = tmp_path / "model.gguf"
    tandem("convert", smollm2, model, "--type", kind)
    ids = llama_cpp.tokenize(model, PROSE)
    exact = llama_cpp.logits(llama_cpp.expand(model, tmp_path / "expanded.gguf"), ids)
    assert_fast_math_is_as_close_as_llama_cpp(tandem, llama_cpp, model, ids, dies, exact, has_experts=False)
