"""tandem computes what Transformers computes from the same Hugging Face folder."""

import importlib

import pytest
import safetensors

from harness.logits import assert_exact, random_ids
from harness.tiny_gguf import ARCHITECTURES

QUESTION = "What is the capital of France?"

VARIANTS = {
    "tied_bfloat16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "sharded_float16": ("qwen2", {"dtype": "float16", "save": {"max_shard_size": "200KB"}}),
    "dense_beside_a_vision_tower": ("qwen35", {"vision": True, "dtype": "bfloat16"}),
    "experts_beside_a_vision_tower": ("qwen35moe", {"vision": True, "save": {"save_original_format": False}}),
}


@pytest.fixture(scope="module")
def hugging_face():
    """Imported on first use, because PyTorch takes seconds to load."""
    return importlib.import_module("harness.hugging_face")


def assert_matches(tandem, hugging_face, folder, dies):
    ids = random_ids(80)  # More than one of the 64-token chunks in which Transformers runs the delta rule.
    assert_exact(tandem, folder, ids, dies, hugging_face.logits(folder, ids))


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if not name.endswith("moe")])
def test_dense(tandem, hugging_face, tmp_path, dies, architecture):
    assert_matches(tandem, hugging_face, hugging_face.write(tmp_path, architecture), dies)


@pytest.mark.parametrize("stacked", [False, True], ids=["one_by_one", "stacked"])
@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_experts(tandem, hugging_face, tmp_path, dies, architecture, stacked):
    folder = hugging_face.write(tmp_path, architecture, save={"save_original_format": not stacked})
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
        names = file.keys()
    telltale = "experts.gate_up_proj" if stacked else "experts.10.up_proj.weight"
    assert any(name.endswith(telltale) for name in names)
    assert_matches(tandem, hugging_face, folder, dies)


@pytest.mark.parametrize("variant", VARIANTS)
def test_ways_of_saving(tandem, hugging_face, tmp_path, dies, variant):
    architecture, options = VARIANTS[variant]
    assert_matches(tandem, hugging_face, hugging_face.write(tmp_path, architecture, **options), dies)


def test_trained_logits(tandem, hugging_face, smollm2, dies):
    ids = hugging_face.chat_ids(smollm2, QUESTION)
    assert_exact(tandem, smollm2, ids, dies, hugging_face.logits(smollm2, ids))


def test_trained_reply(tandem, hugging_face, smollm2, dies):
    command = ["run", smollm2, "-p", QUESTION, "-n", 24, "--temp", 0, "--dies", dies, "--scheme", "tp"]
    assert tandem(*command, "--math", "exact").stdout.strip() == hugging_face.greedy_reply(
        smollm2, QUESTION, 24
    )
    assert "Paris" in tandem(*command).stdout


@pytest.mark.full
@pytest.mark.parametrize("name", ["Qwen/Qwen3-0.6B", "Qwen/Qwen3.5-0.8B"])
def test_trained_qwen(tandem, hugging_face, real_model, dies, name):
    folder = real_model(name, optional=True)
    ids = hugging_face.chat_ids(folder, QUESTION)
    assert_exact(tandem, folder, ids, dies, hugging_face.logits(folder, ids))
    assert "Paris" in tandem("run", folder, "-p", QUESTION, "-n", 256, "--temp", 0, "--dies", dies).stdout
