"""`tandem probe` from end to end, its saved report, and plans made from one."""

import copy
import csv
import json
import random
from pathlib import Path

import pytest

FAST = ["--quick", "--repeats", 1, "--iterations", 64]


@pytest.fixture(scope="module")
def probed(tandem, dies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    result = tandem("probe", "--dies", dies, *FAST, "--json", folder / "p.json", "--html", folder / "p.html")
    return folder, result.stdout, json.loads((folder / "p.json").read_text())


def numbers(value, path=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers(inner, f"{path}.{key}")
    elif not isinstance(value, str | bool):
        yield path, value


def test_the_report_has_its_fixed_fields_and_no_zero_for_a_figure(probed, dies):
    _, _, report = probed
    assert (report["format"], report["version"]) == ("tandem.probe", 1)
    assert report["cross_device"] is dies.startswith("cuda")
    assert "errors" not in report
    assert [(link["from"], link["to"], link["verified"]) for link in report["links"]] == [
        (0, 1, True),
        (1, 0, True),
    ]
    assert "host" in [barrier["name"] for barrier in report["barriers"]]
    for barrier in report["barriers"]:
        assert barrier["pipelined_ms_per_token"] == pytest.approx(barrier["pipelined_us"] * 0.08)
        assert barrier["single_ms_per_token"] == pytest.approx(barrier["single_us"] * 0.08)
    assert [size["bytes"] for size in report["sweep"]] == [1 << 10, 1 << 14, 1 << 18, 1 << 22, 1 << 26]
    assert all(size["verified"] and size["issue_us"] <= size["us"] for size in report["sweep"])
    assert [(shape["rows"], shape["cols"], shape["identical"]) for shape in report["streaming"]] == [
        (8192, 2048, True),
        (248320, 2048, True),
    ]
    if dies.startswith("cpu"):
        assert not {"fragments", "memory"} & report.keys()
        assert {"fragments", "memory", "barrier nccl"} <= {gap["what"] for gap in report["not_measured"]}
        assert all({"remote_gb_per_s", "both_gb_per_s"} <= shape.keys() for shape in report["streaming"])
    else:
        assert [split["count"] for split in report["fragments"]] == [1, 2, 4, 8, 20, 40, 80]
    assert any("native atomics" in gap["what"] for gap in report["not_measured"]) != report["cross_device"]
    for path, value in numbers(report):
        assert value > 0 or path.endswith((".from", ".to", ".barriers_per_token")), path
    assert {"single", "layer", "tp"} <= {prediction["scheme"] for prediction in report["predictions"]}


def test_every_view_warns_and_a_saved_report_shows_the_same(tandem, probed, dies):
    folder, text, report = probed
    tandem("report", folder / "p.json", "--csv", folder / "p.csv")
    assert tandem("report", folder / "p.json").stdout == text
    assert "Predicted fastest" in text
    assert "Not measured" in text
    table = (folder / "p.csv").read_text(encoding="utf-8-sig")
    for view in (text, (folder / "p.html").read_text()):
        assert ("no link between them" in " ".join(view.split())) is not dies.startswith("cuda")
    rows = {tuple(row[:3]): row[3] for row in csv.reader(table.splitlines()) if len(row) > 3}
    assert float(rows["sweep", "1024", "both.gb_per_s"]) == pytest.approx(
        report["sweep"][0]["both"]["gb_per_s"]
    )


def test_a_plan_from_the_probe_uses_its_rate(tandem, probed, tiny_model):
    folder, _, report = probed
    plan = json.loads(tandem("plan", tiny_model("qwen3"), "--probe", folder / "p.json", "--json", "-").stdout)
    assert plan["config"]["dies"] == report["config"]["dies"]
    assert f"reads {report['streaming'][1]['local_gb_per_s']:.4g} GB/s" in plan["assumptions"][1]


def test_a_probe_of_version_1_still_opens_and_plans(tandem, tiny_model):
    path = Path(__file__).parent / "saved_reports" / "probe-1-cpu.json"
    assert "at 168.9 ms per token" in " ".join(tandem("report", path).stdout.split())
    assert "us (measured)" in tandem("plan", tiny_model("qwen3"), "--probe", path).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dies", "cuda:0,0"], "names a GPU twice"),
        (["--dies", "cuda:0"], "give two"),
        (["--dies", "cpu:1"], "give two"),
        (["--dies", "cpu:3"], "give two"),
        (["--dies", "cpu:2", "--comm", "nccl"], "CPU dies"),
        (["--skip", "sweep,everything"], "'everything'"),
        (["--repeats", "0"], "--repeats"),
    ],
)
def test_wrong_usage_is_refused(tandem, flags, message):
    assert message in tandem("probe", *flags, status=2).stderr


def invented_k80():
    """Round figures, none of them measured."""
    assumed = {"prefill_rows": 512, "read_gb_per_s": 150, "launch_us": 5, "prefill_tflops": 1.5}
    assumed |= {"multiprocessors": 13, "gigahertz": 0.8, "tensor_cores": False}
    die = {"kind": "cuda", "free_bytes": 11441 << 20, "can_page": False, "assumed": assumed}
    shape = {"cols": 2048, "identical": True, "remote_gb_per_s": 9, "contended": {"remote_gb_per_s": 7}}
    barrier = {"name": "peer", "comm": "peer", "single_us": 90}
    return {
        "format": "tandem.probe",
        "version": 1,
        "cross_device": True,
        "config": {"dies": "cuda:2,3"},
        "dies": [{"name": f"Tesla K80 (cuda:{index})", **die} for index in (2, 3)],
        "topology": {"limit_gb_per_s": 15.75},
        "links": [{"from": 0, "to": 1, "verified": True}],
        "barriers": [
            {**barrier, "graph": False, "pipelined_us": 50},
            {**barrier, "graph": True, "pipelined_us": 20},
        ],
        "sweep": [{"bytes": 1 << 26, "gb_per_s": 12, "issue_us": 3, "verified": True}],
        "streaming": [
            {**shape, "rows": 8192, "bytes": 7_000_000, "local_gb_per_s": 87.5},  # 70 us, and 10 more.
            {**shape, "rows": 248320, "bytes": 218_000_000, "local_gb_per_s": 100},
        ],
        "fragments": [{"count": 1, "ms": 1.8}, {"count": 2, "ms": 1.7}],
        "graphs": {"raw_ms": 7.2},
        "predictions": [{"scheme": "tp", "comm": "peer", "predicted_ms": 9, "fits": True}],
    }


def test_the_cost_of_a_fragment_is_fitted_to_all_counts(tandem):
    noise = {1: 0.002, 2: -0.003, 4: 0.001}  # Two graphs seem quicker than one. It leaves the slope alone.
    fragments = [{"count": n, "ms": 0.4 + 0.0015 * n + noise.get(n, 0)} for n in (1, 2, 4, 8, 20, 40, 80)]
    saved = json.dumps(invented_k80() | {"fragments": fragments})
    assert "Each extra fragment 1.50 us" in " ".join(tandem("report", "-", input=saved).stdout.split())
    rows = csv.reader(tandem("report", "-", "--csv", "-", input=saved).stdout.splitlines())
    assert [float(row[3]) for row in rows if row[1] == "each extra"] == [pytest.approx(1.5)]


@pytest.fixture
def plan_with(tandem, tiny_model, tmp_path):
    def run(report, *flags, status=0, encoding="utf-8"):
        file = tmp_path / "probe.json"
        file.write_text(json.dumps(report), encoding=encoding)
        result = tandem("plan", tiny_model("qwen3"), "--probe", file, "--json", "-", *flags, status=status)
        return json.loads(result.stdout) if status == 0 else result

    return run


def test_a_probe_of_voltas_keeps_their_halves_unless_math_is_exact(plan_with):
    probe = invented_k80()
    probe["dies"][0]["assumed"] |= {"half_blas": True, "prefill_tflops": 8}
    assert "does 8 TFLOP/s" in plan_with(probe)["assumptions"][1]
    assert "does 0.666 TFLOP/s" in plan_with(probe, "--math", "exact")["assumptions"][1]


def test_a_plan_needs_no_gpu_and_says_what_was_measured(plan_with):
    plan = plan_with(invented_k80(), "--scheme", "stream", encoding="utf-16")
    assert [die["name"] for die in plan["dies"]] == ["Tesla K80 (cuda:2)", "Tesla K80 (cuda:3)"]
    assert "as measured in" in plan["assumptions"][0]
    assert plan["assumptions"][1].startswith(
        "a die reads 100 GB/s, takes 10 us per kernel, and does 1.5 TFLOP/s"
    )
    assert "13 multiprocessors" in plan["assumptions"][1]
    assert "800 MHz" in plan["assumptions"][1]
    assert plan["assumptions"][-2:] == [
        "an exchange by --comm peer takes 20 us (measured), and moves 12 GB/s (measured)",
        "a die reads the other's weights at 7 GB/s (measured)",
    ]
    assert plan["streaming"]["share"] == pytest.approx(7 / 107)
    eager = " ".join(plan_with(invented_k80(), "--scheme", "tp", "--graphs", "off")["assumptions"])
    assert "12 us per kernel" in eager
    assert "50 us (measured)" in eager
    assert "us (measured)" not in " ".join(plan_with(invented_k80(), "--comm", "nccl")["assumptions"])


def test_each_barrier_of_a_token_costs_what_was_measured(plan_with):
    slow = invented_k80()
    slow["barriers"][1]["pipelined_us"] += 1000
    before, after = (
        plan_with(report, "--scheme", "tp", "--profile", "k80") for report in (invented_k80(), slow)
    )
    assert before["barriers_per_token"] > 0
    assert after["predicted_ms"] - before["predicted_ms"] == pytest.approx(before["barriers_per_token"])


def test_a_probe_without_peer_access_rules_out_streaming(plan_with):
    report = invented_k80() | {"topology": {"no_peer_access": "none"}}
    assert plan_with(report)["comms"] == ["host"]
    assert "needs peer access" in plan_with(report, "--scheme", "stream", status=1).stderr


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"format": "other"}, [], "no report that this program knows"),
        ({"version": 2}, [], "newer tandem"),
        ({"config": {"dies": "split:0"}}, ["--profile", "k80"], "says nothing about cuda:0,1"),
        ({}, ["--dies", "cpu:2"], "says nothing about cpu:2"),
        ({"config": {"dies": "cuda:1"}}, [], "dies are not two"),
        ({"sweep": [{"bytes": 1, "gb_per_s": 0, "verified": True}]}, [], "sweep[0].gb_per_s is not a number"),
        ({"barriers": [], "sweep": [], "streaming": [], "fragments": []}, [], "holds no figure"),
    ],
)
def test_a_plan_refuses_a_probe_that_cannot_serve(plan_with, change, flags, message):
    assert message in plan_with(invented_k80() | change, *flags, status=1).stderr


def test_a_damaged_report_is_shown_or_refused(tandem, plan_with, tmp_path):
    def places(value):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield value, key
                yield from places(value[key])

    chance = random.Random(4)
    outcomes = set()
    for _ in range(60):
        report = copy.deepcopy(invented_k80())
        parent, key = chance.choice(list(places(report)))
        parent[key] = chance.choice([None, 0, -1, 1e-320, 1e18, 1e308, "</script>", [], [[]], {}, True])
        planned = plan_with(report, status=None)
        shown = tandem("report", tmp_path / "probe.json", "--html", tmp_path / "probe.html", status=None)
        outcomes |= {("plan", planned.returncode), ("report", shown.returncode)}
        assert '"predicted_ms": null' not in planned.stdout
        assert "internal" not in planned.stderr + shown.stderr
    assert outcomes == {("plan", 0), ("plan", 1), ("report", 0), ("report", 1)}
