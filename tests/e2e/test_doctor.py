"""`tandem doctor` from end to end."""

import json
import re

import pytest

TYPES = "F32 F16 BF16 Q4_0 Q8_0 Q3_K Q4_K Q5_K Q6_K IQ3_XXS IQ3_S IQ4_XS"


def test_sound_dies_pass_every_check(tandem, dies, tmp_path):
    result = tandem("doctor", "--dies", dies, "--json", tmp_path / "d.json")
    report = json.loads((tmp_path / "d.json").read_text())
    assert (report["format"], report["version"]) == ("tandem.doctor", 1)
    results = {check["check"]: check["result"] for check in report["checks"]}
    wanted = [f"weights {name}" for name in TYPES.split()]
    wanted += [f"attention {kv}, heads of {size}" for kv in ("f16", "q8_0", "f32") for size in (64, 128, 256)]
    wanted += ["routing", "delta rule", "candidates", "long prompts", "long products"]
    wanted += ["transport peer", "transport host", "remote weights"]
    assert {name: results.get(name) for name in wanted} == dict.fromkeys(wanted, "ok")
    lines = re.findall(r"^(ok|warning|failed|not checked) +(.*?): ", result.stdout, re.M)
    assert lines == [(verdict, name) for name, verdict in results.items()]
    assert ("launch shapes" in result.stdout) != dies.startswith("cpu")
    assert ("GPUs" in results) == dies.startswith("cpu")
    assert ("on partitions of one GPU" in result.stdout) == dies.startswith("split")
    assert "delta rule" in tandem("report", tmp_path / "d.json").stdout


def test_comm_host_checks_no_other_transport(tandem, dies):
    checks = json.loads(tandem("doctor", "--dies", dies, "--comm", "host", "--json", "-").stdout)["checks"]
    transports = {c["check"]: c["result"] for c in checks if c["check"].startswith(("transport", "remote"))}
    assert {result for name, result in transports.items() if "host" in name} == {"ok"}
    assert {result for name, result in transports.items() if "host" not in name} == {"not checked"}


def test_a_failure_has_a_remedy_a_report_and_status_1(tandem):
    result = tandem(
        "doctor", "--dies", "cuda:62,63", "--nccl-lib", "/no/libnccl.so.2", "--json", "-", status=1
    )
    failed = {c["check"]: c for c in json.loads(result.stdout)["checks"] if c["result"] == "failed"}
    assert {"NCCL", "dies"} <= set(failed)
    assert all(f"remedy: {check['remedy']}" in result.stderr for check in failed.values())


@pytest.mark.parametrize(
    "flags", ["--dies cpu:2 --kernels kepler", "--dies cuda:0,0", "--timeout 0", "--comm peer"]
)
def test_wrong_usage_checks_nothing(tandem, flags):
    assert tandem("doctor", *flags.split(), status=2).stdout == ""
