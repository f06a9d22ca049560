"""Speculative decoding as its users see it: the same text, the figures, and the files of the MTP block."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import safetensors.numpy

from harness import hugging_face, reciter
from harness.edited_gguf import EditedGguf
from harness.mock_hub import COMMIT, REPOSITORY, MockHub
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


@pytest.fixture
def hub() -> Iterator[MockHub]:
    hub = MockHub()
    yield hub
    hub.close()


def block_of(path: Path, layer: int) -> dict[str, Any]:
    prefix = f"blk.{layer}."
    return {k.removeprefix(prefix): v for k, v in EditedGguf(path).tensors.items() if k.startswith(prefix)}


def split(whole: Path) -> tuple[EditedGguf, EditedGguf]:
    """A model of two layers without its block, and the side file with it."""
    bare, side = EditedGguf(whole), EditedGguf(whole)
    bare.tensors = {k: v for k, v in bare.tensors.items() if not k.startswith("blk.2.")}
    bare.keys["qwen35moe.block_count"] = 2
    del bare.keys["qwen35moe.nextn_predict_layers"]
    side.tensors = {k: v for k, v in side.tensors.items() if not re.match(r"blk\.[01]\.", k)}
    return bare, side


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


def test_a_server_on_its_defaults_keeps_using_a_good_block(
    tandem: Tandem, tiny_model: Callable[..., Path], tmp_path: Path
) -> None:
    like = tiny_model("qwen35", layers=8, width=512, ffn=2048, key_heads=2, value_heads=2)
    tandem("synth", tmp_path / "random.gguf", "--like", like, "--mtp", "--type", "F32")
    model = EditedGguf(tmp_path / "random.gguf")
    # Under this head, the model and the block both choose token 0.
    model.tensors["output.weight"] = model.tensors["token_embd.weight"] * 0
    model.tensors["output.weight"][-1] = 1e-9
    tandem("convert", model.save(tmp_path / "wired.gguf"), tmp_path / "m.gguf", "--type", "Q8_0")
    body = {"prompt": [5, 6], "max_tokens": 30, "temperature": 0, "presence_penalty": 0, "ignore_eos": True}
    with Server(tandem.path, tmp_path / "m.gguf", "--dies", "cpu:1", "--threads", 1) as server:
        # A slow step stops drafts for a while, so only some of the replies need have them.
        replies = (server.ask("/v1/completions", body).json()["timings"] for _ in range(200))
        drafted = list(itertools.islice((one for one in replies if one.get("draft_n", 0) >= 12), 8))
    assert len(drafted) == 8
    assert all(one["draft_n_accepted"] == one["draft_n"] for one in drafted)


def test_ab_compares_drafts_on_the_models_own_text(
    tandem: Tandem, reciting_model: Path, tmp_path: Path
) -> None:
    arms = ["--draft-tokens", 3, "--arm", "draft=off", "--arm", "draft=auto"]
    shown = tandem("ab", reciting_model, *CPU, *arms, "-n", 40, "--rounds", 2, "--json", tmp_path / "ab.json")
    off, on = json.loads((tmp_path / "ab.json").read_text())["arms"]
    assert (off["drafted"], on["config"]["draft"]) == (0, "lookup")
    assert on["accepted"] > 30
    ratios = [b["mean_ms"] / a["mean_ms"] for a, b in zip(off["rounds"], on["rounds"], strict=True)]
    assert on["ratio"] == pytest.approx(np.sqrt(np.prod(ratios)))
    assert "Accepted" in shown.stdout
    assert shown.stderr.count("says little about drafts") == 1
    assert "made no drafts" not in shown.stdout


def test_ab_judges_drafts_on_the_reply_that_run_would_give(
    tandem: Tandem, reciting_model: Path, tmp_path: Path
) -> None:
    (tmp_path / "prompt").write_text("Hi\n")
    flags = [reciting_model, *CPU, "-f", tmp_path / "prompt", "-n", 3]

    def of_run(*more: object) -> int:
        tandem("run", *flags, *more, "--report", tmp_path / "r.json")
        return json.loads((tmp_path / "r.json").read_text())["prompt_tokens"]

    def ab(*more: object) -> Any:
        return json.loads(tandem("ab", *flags, *more, "--rounds", 2, "--json", "-").stdout)

    arms = ["--arm", "draft=off", "--arm", "draft=lookup"]
    report = ab(*arms)
    assert report["prompt_tokens"] == of_run() > of_run("--raw")
    assert ab(*arms, "--raw")["prompt_tokens"] == ab("--arm", "tp")["prompt_tokens"] == of_run("--raw")
    assert [warning.split(",")[0] for warning in report["warnings"]] == [
        "draft=lookup made no drafts for this reply"
    ]


def test_a_plan_gives_each_size_of_round_once(tandem: Tandem, with_mtp: Path) -> None:
    assert tandem("plan", with_mtp, "--profile", "k80", "--chunk", 2).stdout.count("and 1 draft") == 1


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


def test_convert_may_replace_its_source_but_not_the_side_file(
    tandem: Tandem, plain: Path, with_mtp: Path, tmp_path: Path
) -> None:
    model = shutil.copy(plain, tmp_path / "m.gguf")
    side = shutil.copy(with_mtp, tmp_path / "mtp-m.gguf")
    assert "give another name" in tandem("convert", model, side, "--type", "F16", status=2).stderr
    tandem("convert", model, model, "--type", "F16")
    assert side.read_bytes() == with_mtp.read_bytes()
    assert model.read_bytes() != plain.read_bytes()


@pytest.mark.parametrize(("blocks", "key"), [(3, None), (2, None), (2, 1)])
def test_the_blocks_tensor_counts_for_more_than_its_key(
    tandem: Tandem, with_mtp: Path, tmp_path: Path, blocks: int, key: int | None
) -> None:
    model = EditedGguf(with_mtp)
    del model.keys["qwen35moe.nextn_predict_layers"]
    model.keys |= {"qwen35moe.block_count": blocks} | ({"qwen35moe.nextn_predict_layers": key} if key else {})
    run = [*CPU, "-p", "Hi", "--seed", 1, "--ignore-eos", "-n", 12]
    result = tandem("run", model.save(tmp_path / "m.gguf"), *run)
    assert "auto: --draft mtp" in result.stderr
    assert result.stdout == tandem("run", with_mtp, *run).stdout


@pytest.mark.parametrize(
    ("model", "sides", "chosen"),
    [
        ("m-Q4_K_M", ["mtp-m-BF16", "mtp-m-Q8_0", "mtp-m-Q4_0"], "mtp-m-Q4_0"),
        ("m-Q4_K_M", ["mtp-m-Q4_0", "mtp-m-Q4_K_M"], "mtp-m-Q4_K_M"),
        ("m-Q6_K", ["mtp-m-BF16", "mtp-m-Q4_0", "mtp-m-Q8_0"], "mtp-m-Q8_0"),
        ("m-Q2_K", ["mtp-m", "mtp-m-IQ2_XXS", "mtp-m-Q8_0"], "mtp-m-Q8_0"),
        ("Q8_0/m-Q8_0", ["Q4_0/mtp-m-Q8_0", "mtp-m-BF16", "mtp-m-Q8_0"], "mtp-m-Q8_0"),
        ("m-Q8_0/m-Q8_0", ["m-Q8_0/mtp-m-Q8_0", "mtp-m-Q8_0"], "m-Q8_0/mtp-m-Q8_0"),
        ("tuned/m-Q8_0", ["mtp-m-Q8_0"], None),
    ],
)
def test_the_nearest_side_file_comes_from_the_hub_and_is_used(
    tandem: Tandem, with_mtp: Path, hub: MockHub, tmp_path: Path, model: str, sides: list[str], chosen: str
) -> None:
    bare, side = (part.save(tmp_path / "part").read_bytes() for part in split(with_mtp))
    hub.files = {f"{model}.gguf": bare} | {f"{name}.gguf": side for name in sides}
    result = tandem("run", f"hf:{REPOSITORY}", *CPU, "-p", "Hi", "-n", 1, env=hub.environment(tmp_path))
    assert f"auto: --draft {'mtp' if chosen else 'lookup'}" in result.stderr
    fetched = [request.path.split(f"{COMMIT}/")[1] for request in hub.downloads()]
    assert fetched == [f"{name}.gguf" for name in [model, chosen] if name]


def test_a_missing_side_file_is_planned_for_and_fetched_later(
    tandem: Tandem, with_mtp: Path, hub: MockHub, tmp_path: Path
) -> None:
    bare, side = (part.save(tmp_path / "part").read_bytes() for part in split(with_mtp))
    hub.files = {"m-F32.gguf": bare, "mtp-m-F32.gguf": side}
    env, remote = hub.environment(tmp_path), f"hf:{REPOSITORY}"

    def planned(model: object) -> Any:
        flags = ["--profile", "k80", "--draft", "mtp", "--json", "-"]
        return json.loads(tandem("plan", model, *flags, env=env).stdout)["dies"]

    def run(**more: object) -> str:
        return tandem("run", remote, *CPU, "-p", "Hi", "-n", 1, env=env | more).stderr

    assert planned(remote) == planned(with_mtp)
    hub.faults = [None, 404]
    assert "MTP file is left out" in run()
    assert planned(remote) == planned(with_mtp)
    hub.requests.clear()
    assert "the cache lacks the MTP file" in run(HF_HUB_OFFLINE=1)
    assert hub.requests == []
    assert "auto: --draft mtp" in run()
    assert len(hub.downloads()) == 1
    hub.requests.clear()
    assert "auto: --draft mtp" in run()
    assert planned(remote) == planned(with_mtp)
    assert hub.requests == []


def test_bench_times_verifying_and_rounds(tandem: Tandem, plain: Path, with_mtp: Path) -> None:
    steps = ["verify1", "verify4", "reject4"]
    for model, expected in [(plain, steps), (with_mtp, [*steps, "round4"])]:
        flags = ["--pp", 0, "--tg", 0, "--verify", "1,4", "--reps", 1, "--json", "-"]
        results = json.loads(tandem("bench", model, *CPU, *flags).stdout)["results"]
        assert [result["test"] for result in results] == expected
        assert results[1]["tokens_per_s"] <= 2 * 4000 / results[1]["p50_ms"]
    assert "leave --draft off out" in tandem("bench", plain, "--verify", 2, "--draft", "off", status=2).stderr
    assert "--chunk is 4" in tandem("bench", plain, "--verify", 8, "--chunk", 4, status=2).stderr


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
    bare, side = split(with_mtp)
    model = bare.save(tmp_path / "m-UD-Q4_K_M.gguf")
    side.save(tmp_path / "mtp-other-F32.gguf")
    run = [*CPU, "-p", "Hi", "--seed", 1, "--ignore-eos", "-n", 12, "--math", "exact", "--draft-tokens", 2]
    without = tandem("run", model, *run)
    assert "auto: --draft lookup" in without.stderr

    (tmp_path / "mtp-m-F32.gguf").write_bytes(b"GGUF, but cut short")
    assert "MTP file is left out" in tandem("run", model, *run).stderr
    side.save(tmp_path / "mtp-m-F32.gguf")
    assert "is a side file" in tandem("run", tmp_path / "mtp-m-F32.gguf", *run, status=1).stderr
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
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--profile", "k80", "--draft", "mtp", "--json", "-"]
    bare, whole = (json.loads(tandem("plan", m, *flags).stdout) for m in [tmp_path / "config.json", folder])
    assert bare["dies"] == whole["dies"]

    own["mtp.fc.weight"] = own["mtp.fc.weight"].astype("i1")
    safetensors.numpy.save_file(weights | layer | own, tmp_path / "weights")
    shutil.move(tmp_path / "weights", folder / "model.safetensors")
    assert "MTP block is left out" in tandem("plan", folder, *CPU).stderr
