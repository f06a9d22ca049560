"""The count of a launch's instructions, against a kernel whose path is known."""

import importlib
import sys

import pytest

from conftest import CUDA11, ROOT
from harness.program import run

CHECKS = ROOT / "tools" / "checks"


@pytest.fixture(scope="module")
def counted_loop(nvcc11, tmp_path_factory):
    target = tmp_path_factory.mktemp("issued") / "matvec.cu.o"
    return nvcc11("counted_loop.cu", target, "-gencode=arch=compute_37,code=sm_37")


@pytest.fixture
def issued(counted_loop, monkeypatch):
    """Each opcode with its count, for three blocks."""
    monkeypatch.syspath_prepend(CHECKS)
    warps = importlib.import_module("kepler_warps")
    (kernel,) = importlib.import_module("sass").read_object(counted_loop, CUDA11, "sm_37").kernels

    def count(least):
        launch = warps.Launch(3, 64, 0, least.to_bytes(4, "little", signed=True))
        return list(zip([i.opcode for i in kernel.code], warps.count_issued(kernel, launch), strict=True))

    return count


@pytest.mark.parametrize("least", [-9, -4, 0, 20])
def test_a_warp_issues_a_loop_as_often_as_its_slowest_lane(issued, least):
    counts = dict(issued(least))
    assert counts["BAR.SYNC"] == 6
    assert counts["NOP.TRIG"] == sum(
        max(0, least + block + last // 10) for block in range(3) for last in (31, 63)
    )


@pytest.mark.parametrize(("opcode", "operands"), [("POPC", "R0, R1, R1"), ("S2R", "R0, SR_LANEID")])
def test_what_cannot_be_followed_is_refused(monkeypatch, opcode, operands):
    monkeypatch.syspath_prepend(CHECKS)
    sass, warps = map(importlib.import_module, ["sass", "kepler_warps"])
    kernel = sass.Kernel("odd", 2, 0, 0, [sass.Instruction(8, "", opcode, operands)], [])
    with pytest.raises(SystemExit, match="POPC|SR_LANEID"):
        warps.count_issued(kernel, warps.Launch(1, 32, 0, b""))


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (0.9, 1), (1.1, 1)])
def test_a_model_that_is_off_fails(issued, counted_loop, tmp_path, factor, status):
    modelled = round(factor * sum(count for _, count in issued(20)))
    (tmp_path / "launches").write_text(
        f"_ZN6tandem4cuda6matvec6KernelILi1ELb0EEEvi 3 64 0 {modelled} 14000000\n"
    )
    tool = [sys.executable, CHECKS / "issued.py", "--cuda", CUDA11, counted_loop, tmp_path / "launches"]
    assert ("correct workload.cc" in run(*tool, status=status).stderr) == bool(status)
