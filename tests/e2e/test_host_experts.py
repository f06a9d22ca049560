"""Routed experts in host memory: every family's logits, the reports, and the plans for a K80."""

import csv
import json
import re

import numpy as np
import pytest
import transformers

from harness import hugging_face
from harness.full_size import write
from harness.logits import EXACT_TOLERANCE, random_ids

CPU = ["--dies", "cpu:2", "--threads", 2]


@pytest.mark.parametrize("family", ["mixtral", "qwen3next", "gemma4_experts", "gpt-oss"])
def test_every_family_matches_transformers(tandem, dies, tmp_path, family):
    folder = hugging_face.write(tmp_path, family)
    for scheme, threads in [("single", 1), ("tp", 2)]:
        flags = [
            "--dies",
            dies,
            "--scheme",
            scheme,
            "--threads",
            threads,
            "--math",
            "exact",
            "--host-experts",
            2,
        ]
        plan = tandem("plan", folder, *flags, "--ctx", 2048, "--chunk", 2048).stdout
        rows = int(re.search(r"from (\d+) tokens in a step, a die fetches", plan)[1])
        # The first chunk is fetched; the host computes the next, and the decoded rest.
        ids = random_ids(rows + 30)
        logits = tandem.logits(folder, ids, *flags, "--prefill", rows + 20, "--chunk", rows)
        assert np.abs(logits - hugging_face.logits(folder, ids)).max() <= EXACT_TOLERANCE, scheme


def test_reports_show_the_host_as_a_lane(tandem, tiny_model, tmp_path):
    model, file = tiny_model("qwen35moe"), tmp_path / "run.json"
    tandem("run", model, "-p", "Hi", "-n", 8, "--ignore-eos", *CPU, "--host-experts", 2, "--report", file)
    report = json.loads(file.read_text())
    assert report["config"]["host_experts"] == 2
    for token in report["tokens"]:
        assert len(token["dies"]) == 2
        assert 0 < token["host"]["compute_ms"] < token["ms"]
    assert {op["name"] for op in report["breakdown"]["host"]["ops"]} == {"experts up", "experts down", "idle"}
    assert all(timeline["host"]["spans"] for timeline in report["timelines"])
    assert "host experts" in tandem("report", file).stdout
    tandem("report", file, "--csv", tmp_path / "run.csv")
    with (tmp_path / "run.csv").open() as rows:
        assert (
            float(next(csv.DictReader(rows))["host_compute_ms"]) == report["tokens"][0]["host"]["compute_ms"]
        )

    bench = tandem("bench", model, "--pp", 0, "--tg", 4, "--reps", 1, "--ops", *CPU, "--host-experts", 2)
    assert "The host's experts: of" in bench.stdout


def test_ab_compares_splits(tandem, tiny_model):
    arms = ["--arm", "host-experts=off", "--arm", "host-experts=2"]
    result = tandem("ab", tiny_model("qwen35moe"), *arms, "-n", 4, "--rounds", 2, *CPU, "--json", "-")
    without, split = json.loads(result.stdout)["arms"]
    assert split["outputs_agree"]
    assert "--host-experts 2" in split["flags"]
    assert ("host" in without["breakdown"], "host" in split["breakdown"]) == (False, True)


def test_the_35b_at_q6_k_fits_a_k80_with_the_host_and_only_so(tandem, tmp_path):
    model = write(tmp_path / "35b.gguf", "Qwen3.5-35B-A3B", "Q6_K")
    result = tandem("plan", model, "--profile", "k80", "--json", tmp_path / "plan.json")
    report = json.loads((tmp_path / "plan.json").read_text())
    layers = report["config"]["host_experts"]
    assert report["host_bytes"] == layers * (256 * 3 * 512 * 8 * 210 + 2 * 2048 * 4)  # And each die's norm.
    assert f"The routed experts of {layers} layers stay in host memory" in result.stdout
    assert f"auto: --host-experts {layers} (" in result.stderr
    assert "Experts in host memory" in tandem("report", tmp_path / "plan.json").stdout
    refused = tandem("plan", model, "--profile", "k80", "--host-experts", "off", status=1)
    assert "--host-experts auto" in refused.stderr


@pytest.mark.parametrize(("family", "kind"), [("qwen3_next", "Q4_K"), ("gpt_oss", "MXFP4")])
def test_the_80b_and_the_120b_fit_a_k80(tandem, tmp_path, family, kind):
    config = tmp_path / "config.json"
    transformers.AutoConfig.for_model(family).to_json_file(config, use_diff=False)  # Its defaults are those.
    report = json.loads(tandem("plan", config, "--type", kind, "--profile", "k80", "--json", "-").stdout)
    assert report["model"]["parameters"] > 79e9
    assert report["config"]["ctx"] >= 32768
    assert 20e9 < report["host_bytes"] < 60e9
    # A long prompt takes no longer than if the weights crossed while the dies rested.
    seconds = 2048 / report["predicted_prefill_tokens_per_s"]
    roomy = float(re.search(r"would give [\d.]+ and (\d+)", " ".join(report["choices"]))[1])
    assert 2048 / roomy < seconds < 2048 / roomy + report["host_bytes"] / 10e9


@pytest.mark.parametrize(("layers", "sequences", "mib"), [(10, 1, 42), (29, 1, 130), (29, 16, 238)])
def test_a_plan_counts_what_the_driver_takes_for_host_layers(tandem, tmp_path, layers, sequences, mib):
    """`mib` is what the driver of an H100 or H200 took for their graphs and pinned memory."""
    model = write(tmp_path / "35b.gguf", "Qwen3.5-35B-A3B", "Q4_K")

    def driver_mib(host_experts):
        flags = ["--profile", "p40", "--dies", "cuda:0", "--ctx", 2048, "--parallel", sequences]
        planned = tandem("plan", model, *flags, "--host-experts", host_experts, "--json", "-")
        return json.loads(planned.stdout)["dies"][0]["overhead_bytes"] / 2**20

    assert mib <= driver_mib(layers) - driver_mib("off") < 1.3 * mib
