"""Speculative decoding as its users see it: the same text, the figures, and the files of the MTP block."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import safetensors.numpy

from harness import hugging_face, reciter
from harness.edited_gguf import EditedGguf
from harness.program import Tandem
from harness.server import Server

CPU = ["--dies", "cpu:2", "--threads", 2]
SMALL = {"ffn": 64, "shared_ffn": 64, "key_heads": 2, "value_heads": 4, "layers": 2}
# The reciting model answers with this again and again, unless it may stop.
HELLO = "".join(map(str, reciter.SCRIPTS["hello"]))
ENDLESS = ["-p", "Hi", "--temp", 0, "--ignore-eos", "-n", 60]


@pytest.fixture(scope="module")
def plain(tiny_model: Callable[..., Path]) -> Path:
    return tiny_model("qwen35moe", **SMALL)


@pytest.fixture(scope="module")
def with_mtp(tandem: Tandem, plain: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("mtp") / "m.gguf"
    tandem("synth", path, "--like", plain, "--mtp", "--type", "F32")
    return path


def block_of(path: Path, layer: int) -> dict[str, Any]:
    prefix = f"blk.{layer}."
    return {k.removeprefix(prefix): v for k, v in EditedGguf(path).tensors.items() if k.startswith(prefix)}


def test_a_run_shows_its_drafts_and_divides_each_step(
    tandem: Tandem, reciting_model: Path, tmp_path: Path
) -> None:
    off = tandem("run", reciting_model, *CPU, *ENDLESS, "--draft", "off")
    on = tandem("run", reciting_model, *CPU, *ENDLESS, "--draft-tokens", 4, "--report", tmp_path / "r.json")
    assert on.stdout == off.stdout
    assert "drafts" not in off.stderr
    assert "auto: --draft lookup" in on.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    summary, tokens = report["summary"], report["tokens"]
    assert f"{summary['accepted']} of {summary['drafted']} drafts accepted" in on.stderr
    assert len(tokens) == 60
    assert summary["accepted"] == 59 - tokens[-1]["step"] > 30
    assert summary["tokens_per_step"] == pytest.approx(59 / tokens[-1]["step"])
    burst = [token for token in tokens if token["step"] == tokens[-1]["step"] - 1]
    assert [token["ms"] for token in burst] == [burst[0]["ms"]] * 5
    assert summary["p99_step_ms"] >= 5 * burst[0]["ms"]
    for token in tokens:
        assert all(sum(die.values()) <= token["ms"] for die in token["dies"])
    assert report["breakdown"]["tokens"] == tokens[-1]["step"]
    assert burst[0]["batch"] == 5
    assert "drafts were accepted" in " ".join(tandem("report", tmp_path / "r.json").stdout.split())


def test_a_seed_repeats_though_the_number_of_drafts_follows_the_clock(
    tandem: Tandem, reciting_model: Path, dies: str
) -> None:
    flags = [*ENDLESS, "--dies", dies, "--seed", 1]
    adapting, fixed = (tandem("run", reciting_model, *flags, *more) for more in [[], ["--draft-tokens", 4]])
    assert adapting.stdout == fixed.stdout
    assert "drafts accepted" in fixed.stderr
    assert dies.startswith("cpu") or "drafts accepted" not in adapting.stderr


def test_the_server_counts_drafts_and_a_stop_string_cuts_a_burst(serve: Callable[..., Server]) -> None:
    body = {"prompt": [reciter.first_token("hello") + i for i in [0, 1, 2, 3, 4, 5, 0, 1, 2]]}
    with serve("--draft-tokens", 8) as server:
        whole = server.ask("/v1/completions", body | {"temperature": 0}).json()
        assert HELLO.endswith(whole["choices"][0]["text"])
        timings = whole["timings"]
        assert timings["draft_n"] >= timings["draft_n_accepted"] == 2
        assert server.metric("drafted_tokens_total") == timings["draft_n"]
        assert server.metric("accepted_tokens_total") == 2
        cut = server.ask("/v1/completions", body | {"temperature": 0, "stop": " are"}).json()
        assert (cut["choices"][0]["text"], cut["usage"]["completion_tokens"]) == ("! How", 2)


def test_ab_compares_drafts_on_the_models_own_text(
    tandem: Tandem, reciting_model: Path, tmp_path: Path
) -> None:
    arms = ["--arm", "draft=off", "--arm", "draft=auto,draft-tokens=3"]
    shown = tandem("ab", reciting_model, *CPU, *arms, "-n", 40, "--rounds", 2, "--json", tmp_path / "ab.json")
    off, on = json.loads((tmp_path / "ab.json").read_text())["arms"]
    assert (off["drafted"], on["config"]["draft"]) == (0, "lookup")
    assert on["accepted"] > 30
    ratios = [b["mean_ms"] / a["mean_ms"] for a, b in zip(off["rounds"], on["rounds"], strict=True)]
    assert on["ratio"] == pytest.approx(np.sqrt(np.prod(ratios)))
    assert "Accepted" in shown.stdout
    assert shown.stderr.count("may flatter drafts") == 1


def test_drafts_take_only_the_memory_that_is_left_over(tandem: Tandem, with_mtp: Path) -> None:
    def plan(*flags: object) -> Any:
        return json.loads(tandem("plan", with_mtp, *CPU, "--ctx", 256, "--json", "-", *flags).stdout)

    for name in ["off", "lookup", "mtp"]:
        needed = max(die["total_bytes"] for die in plan("--scheme", "tp", "--draft", name)["dies"])
        assert plan("--scheme", "tp", "--die-memory", f"{needed}B")["config"]["draft"] == name


@pytest.mark.parametrize(
    ("model", "side", "draft"),
    [("m-9B", "m-4B", "lookup"), ("m-9B", "m-9B-Q8_0", "mtp"), ("m-UD-Q4_K_XL", "m.bf16", "mtp")],
)
def test_a_side_file_differs_only_in_its_type(
    tandem: Tandem, plain: Path, with_mtp: Path, tmp_path: Path, model: str, side: str, draft: str
) -> None:
    shutil.copy(plain, tmp_path / f"{model}.gguf")
    shutil.copy(with_mtp, tmp_path / f"mtp-{side}.gguf")
    report = json.loads(tandem("plan", tmp_path / f"{model}.gguf", *CPU, "--json", "-").stdout)
    assert report["config"]["draft"] == draft


def test_bench_times_verifying_and_rounds(tandem: Tandem, plain: Path, with_mtp: Path) -> None:
    for model, expected in [(plain, ["verify1", "verify4"]), (with_mtp, ["verify1", "verify4", "round4"])]:
        flags = ["--pp", 0, "--tg", 0, "--verify", "1,4", "--reps", 1, "--json", "-"]
        results = json.loads(tandem("bench", model, *CPU, *flags).stdout)["results"]
        assert [result["test"] for result in results] == expected
        assert results[1]["tokens_per_s"] <= 2 * 4000 / results[1]["p50_ms"]
    assert "leave --draft off out" in tandem("bench", plain, "--verify", 2, "--draft", "off", status=2).stderr


def test_plan_counts_the_block(tandem: Tandem, tiny_model: Callable[..., Path], tmp_path: Path) -> None:
    plain, with_mtp = tiny_model("qwen35moe", **SMALL | {"layers": 12}), tmp_path / "m.gguf"
    tandem("synth", with_mtp, "--like", plain, "--mtp", "--type", "F32")

    def plan(*flags: object) -> Any:
        return json.loads(tandem("plan", with_mtp, "--scheme", "single", "--json", "-", *flags).stdout)

    off, lookup, mtp = (plan("--profile", "k80", "--draft", name) for name in ["off", "lookup", "mtp"])
    assert plan("--profile", "k80")["config"]["draft"] == "mtp"
    assert "verify" not in off["predictions"][0]
    block = sum(tensor.nbytes for tensor in block_of(with_mtp, 12).values())
    assert off["dies"][0]["weights_bytes"] == lookup["dies"][0]["weights_bytes"]
    assert mtp["dies"][0]["weights_bytes"] >= off["dies"][0]["weights_bytes"] + block
    verify, round_ = (one["predictions"][0]["verify"][1] for one in [lookup, mtp])
    assert off["predicted_ms"] < verify["predicted_ms"] < round_["predicted_ms"]
    assert 0 < verify["break_even_acceptance"] < round_["break_even_acceptance"] <= 1
    assert plan(*CPU)["config"]["draft"] == "mtp"
    assert "has none" in tandem("plan", plain, *CPU, "--draft", "mtp", status=1).stderr


def test_the_block_comes_from_the_file_or_from_one_beside_it_and_convert_keeps_it(
    tandem: Tandem, with_mtp: Path, tmp_path: Path
) -> None:
    bare, side = EditedGguf(with_mtp), EditedGguf(with_mtp)
    bare.tensors = {k: v for k, v in bare.tensors.items() if not k.startswith("blk.2.")}
    bare.keys["qwen35moe.block_count"] = 2
    del bare.keys["qwen35moe.nextn_predict_layers"]
    side.tensors = {k: v for k, v in side.tensors.items() if not re.match(r"blk\.[01]\.", k)}
    model = bare.save(tmp_path / "m-UD-Q4_K_M.gguf")
    side.save(tmp_path / "mtp-other-F32.gguf")
    run = [*CPU, "-p", "Hi", "--seed", 1, "--ignore-eos", "-n", 12, "--math", "exact", "--draft-tokens", 2]
    without = tandem("run", model, *run)
    assert "auto: --draft lookup" in without.stderr

    (tmp_path / "mtp-m-F32.gguf").write_bytes(b"GGUF, but cut short")
    assert "MTP file is left out" in tandem("run", model, *run).stderr
    side.save(tmp_path / "mtp-m-F32.gguf")
    tandem("convert", model, tmp_path / "whole.gguf", "--type", "F32")
    np.testing.assert_equal(block_of(tmp_path / "whole.gguf", 2), block_of(with_mtp, 2))
    for path in [model, tmp_path / "whole.gguf"]:
        result = tandem("run", path, *run)
        assert "auto: --draft mtp" in result.stderr
        assert "drafts accepted" in result.stderr
        assert result.stdout == without.stdout


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_a_folders_block_is_translated_like_a_layer(
    tandem: Tandem, architecture: str, tmp_path: Path
) -> None:
    folder = hugging_face.write(tmp_path / "model", architecture)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    layer = {re.sub(r".*layers\.3\.", "mtp.layers.0.", k): v for k, v in weights.items() if "layers.3." in k}
    random = np.random.default_rng(0)
    norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
    own = {f"mtp.{name}.weight": random.random(128, "f4") for name in norms}
    own["mtp.fc.weight"] = random.random((128, 256), "f4")
    safetensors.numpy.save_file(weights | layer | own, tmp_path / "weights")
    shutil.move(tmp_path / "weights", folder / "model.safetensors")

    tandem("convert", folder, tmp_path / "m.gguf", "--type", "F32")
    expected = block_of(tmp_path / "m.gguf", 3) | {"nextn.eh_proj.weight": own["mtp.fc.weight"]}
    expected |= {f"nextn.{ours}.weight": own[f"mtp.{theirs}.weight"] + 1 for theirs, ours in norms.items()}
    np.testing.assert_equal(block_of(tmp_path / "m.gguf", 4), expected)
    keys = EditedGguf(tmp_path / "m.gguf").keys
    assert (keys[f"{architecture}.block_count"], keys[f"{architecture}.nextn_predict_layers"]) == (5, 1)
    assert "auto: --draft mtp" in tandem("plan", folder, *CPU).stderr

    own["mtp.fc.weight"] = own["mtp.fc.weight"].astype("i1")
    safetensors.numpy.save_file(weights | layer | own, tmp_path / "weights")
    shutil.move(tmp_path / "weights", folder / "model.safetensors")
    assert "MTP block is left out" in tandem("plan", folder, *CPU).stderr
