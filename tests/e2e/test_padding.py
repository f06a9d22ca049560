"""Widths that are no whole slabs: what a GPU pads them by, and the uneven cuts that limit it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from harness import hugging_face
from harness.logits import EXACT_TOLERANCE, random_ids
from harness.program import Tandem

GEMMA_26B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": True,  # As in Gemma, so that the dies hold every tensor of the file.
}
SHAPES = {
    "Gemma 4 26B": (GEMMA_26B, "Q4_K"),
    "gpt-oss 20B": (GPT_OSS_20B, "MXFP4"),
    "gpt-oss 120B": (GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}, "MXFP4"),
}


def plan(tandem: Tandem, folder: Path, name: str, dies: int, scheme: str) -> dict[str, Any]:
    config, kind = SHAPES[name]
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--profile", "k80", "--dies", "cuda:" + ",".join(map(str, range(dies))), "--ctx", 1024]
    flags += ["--host-experts", "off", "--type", kind, "--scheme", *scheme.split(), "--json", "-"]
    return json.loads(tandem("plan", folder, *flags, status=None).stdout)


@pytest.mark.parametrize("name", SHAPES)
def test_the_dies_hold_under_a_tenth_more_than_the_file(tandem: Tandem, tmp_path: Path, name: str) -> None:
    """That counts the routers and KV heads that dies repeat, besides the padding."""
    groups = [(size, f"tp --tp-size {size}") for size in [2, 3, 4, 8]]
    for dies, scheme in [(1, "single"), (2, "layer"), (2, "stream"), (4, "layer"), (4, "tp"), *groups]:
        report = plan(tandem, tmp_path, name, dies, scheme)
        held = sum(die["weights_bytes"] for die in report["dies"])
        assert 1 < held / sum(report["model"]["bytes_by_type"].values()) < 1.1, (dies, scheme)


@pytest.mark.parametrize("dies", [2, 4])
def test_the_larger_share_goes_round(tandem: Tandem, tmp_path: Path, dies: int) -> None:
    report = plan(tandem, tmp_path, "Gemma 4 26B", dies, f"tp --tp-size {dies}")
    held = [die["weights_bytes"] for die in report["dies"]]
    assert max(held) < 1.05 * np.mean(held)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gemma4_experts", {"moe_intermediate_size": 704, "intermediate_size": 530}),
        ("gpt-oss", {"intermediate_size": 704}),
    ],
)
def test_cuts_in_slabs_match_transformers(
    tandem: Tandem, tmp_path: Path, dies: str, name: str, sizes: dict[str, int]
) -> None:
    model, ids = hugging_face.write(tmp_path, name, **sizes), random_ids(40)
    expected = hugging_face.logits(model, ids)
    for group in [[dies], ["cpu:4", "--tp-size", 4, "--threads", 4]]:  # Of four dies, one gets no channel.
        logits = tandem.logits(
            model, ids, "--math", "exact", "--scheme", "tp", "--prefill", 21, "--dies", *group
        )
        assert np.abs(logits - expected).max() <= EXACT_TOLERANCE, group
