"""What bench adds to throughput: percentiles, sampling and the time of each kind of op."""

import json

import pytest

SHORT = ["--pp", 4, "--tg", 3, "--reps", 2, "--dies", "cpu:2", "--scheme", "tp"]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("qwen3")


def test_ops_account_for_a_step(tandem, model):
    report = json.loads(tandem("bench", model, *SHORT, "--ops", "--sample", "--json", "-").stdout)
    assert [result["test"] for result in report["results"]] == ["pp4", "tg3", "tg3+sample"]
    for result in report["results"][1:]:
        assert 0 < result["p50_ms"] <= result["p99_ms"]
        for die in result["dies"]:
            parts = die["compute_ms"] + die["transfer_ms"] + die["wait_ms"]
            assert sum(op["ms"] for op in die["ops"]) == pytest.approx(parts)
            assert 0 < parts <= result["mean_ms"]
        ops = [op for die in result["dies"] for op in die["ops"]]
        assert sum(op.get("bytes", 0) for op in ops) == report["bytes_per_token"]
        assert [op["launches"] for op in ops if op["name"] == "head"] == [1, 1]


def test_the_table_shows_what_was_asked_for(tandem, model):
    plain, recorded, ops = (
        tandem("bench", model, *SHORT, *flag).stdout for flag in ([], ["--record"], ["--ops"])
    )
    assert "p99 ms" in plain
    assert "transfer" not in plain
    assert "transfer" in recorded
    assert "GB/s" not in recorded
    assert "GB/s" in ops
    assert "all-reduce" in ops
