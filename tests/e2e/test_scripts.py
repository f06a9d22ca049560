"""The set-up steps and the test summary, against a pretend driver and pretend toolkits."""

import sys
from pathlib import Path

import pytest

from harness.program import run

TOOLS = Path(__file__).resolve().parents[2] / "tools"

DRIVER = """
extern "C" {
const int cards[] = {CARDS};
int cuInit(unsigned) { return VERSION == 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = sizeof cards / sizeof *cards; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? cards[device] / 10 : cards[device] % 10;
  return 0;
}
}
"""
TOOLKITS = {
    "11.2": [35, 37, 50, 61, 75, 86],
    "11.4": [35, 37, 50, 61, 75, 86],
    "11.6": [35, 37, 50, 61, 75, 86],
    "11.8": [35, 37, 50, 61, 75, 86, 90],
    "12.4": [50, 61, 75, 86, 90],
    "13.0": [75, 86, 90, 100, 120],
}


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "a path with spaces"
    path.mkdir()
    return path


def setup_steps(folder, script, env=None, **options):
    env = {
        "TANDEM_CACHE": folder / "cache",
        "CUDACXX": None,
        "CXX": None,
        "TANDEM_TOOLCHAIN": None,
        **(env or {}),
    }
    return run("bash", "-c", '. "$0"\n' + script, TOOLS / "setup" / "all.sh", env=env, cwd=folder, **options)


# Like the real ones, the pretend 11.4 fails with the portable g++ 11. The pretend 11.6 fails with any.
NVCC = """#!/bin/sh
case "{version} $2" in
  11.4*/portable/* | "11.6 "?*) echo "error: parameter packs not expanded"; exit 1 ;;
esac
echo "release {version}, V{version}.1"; printf "%s\\n" {codes}
"""
PRIVATE_TOOLKIT = 'need_cuda11() { CUDA11="cuda 11.8"; }'
UBUNTU = """
    distribution() { echo ubuntu 20.04; }
    uname() { echo x86_64; }
    need_from_conda() { mkdir -p "$1/bin" && ln -s "$(command -v g++)" "$1/$PORTABLE_CXX"; }
    gcc_major_version() { echo 11; }
    need_host_toolchain
"""


def choose(folder, mode, driver, cards, installed, machine=PRIVATE_TOOLKIT, **options):
    """Runs choose_toolchain on a machine with that driver, those cards and those toolkits."""
    defines = [f"-DVERSION={driver}", "-DCARDS=" + ",".join(map(str, cards or [0]))]
    run("g++", "-xc++", "-shared", "-fPIC", *defines, "-o", folder / "libcuda.so.1", "-", input=DRIVER)
    for version, known in TOOLKITS.items():
        nvcc = folder / f"cuda {version}" / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        codes = " ".join(f"sm_{card}" for card in known)
        nvcc.write_text(NVCC.format(version=version, codes=codes))
        nvcc.chmod(0o755)
    script = f"""
        installed_toolkits() {{ for v in {" ".join(installed)}; do echo "cuda $v/bin/nvcc"; done; }}
        {machine}
        need_packages() {{ :; }}
        want_kepler_nccl() {{ :; }}
        choose_toolchain {mode}
        printf '%s\\n' "BUILD=${{BUILD##*/}}" "${{CUDA_OPTIONS[@]}}"
    """
    return setup_steps(folder, script, {"LD_LIBRARY_PATH": folder, **options.pop("env", {})}, **options)


@pytest.mark.parametrize(
    ("mode", "driver", "cards", "installed", "build", "toolkit", "architectures"),
    [
        ("auto", 11040, [37, 37], [], "build-k80", "11.8", "37-real"),
        ("auto", 11040, [37, 37, 30], ["12.4", "11.2", "11.4"], "build-k80", "11.4", "37-real"),
        ("auto", 11040, [61, 37, 37], ["12.4"], "build-k80", "11.8", "37-real;61-real"),
        ("auto", 11040, [37, 37], ["11.6", "11.4"], "build-k80", "11.4", "37-real"),
        ("auto", 11040, [37, 37], ["11.6"], "build-k80", "11.8", "37-real"),
        ("auto", 13000, [90], ["13.0", "12.4"], "build", "13.0", "90-real"),
        ("auto", 12020, [86], ["13.0", "12.4"], "build", "12.4", "86-real"),
        ("auto", 13000, [61], ["13.0"], "build", "11.8", "61-real"),
        ("auto", 13000, [120], ["12.4"], "build", "12.4", "90-virtual"),
        ("auto", 0, [], ["13.0"], "build", "13.0", None),
        ("k80", 0, [], ["13.0"], "build-k80", "11.8", "37-real"),
        ("auto", 0, [], [], "build", None, None),
        ("cpu", 13000, [90], ["13.0"], "build", None, None),
    ],
)
def test_the_toolkit_suits_the_machine(folder, mode, driver, cards, installed, build, toolkit, architectures):
    lines = choose(folder, mode, driver, cards, installed).stdout.splitlines()
    chosen = dict(line.removeprefix("-D").split("=", 1) for line in lines)
    assert chosen["BUILD"] == build
    assert chosen.get("CMAKE_CUDA_COMPILER") == (toolkit and f"cuda {toolkit}/bin/nvcc")
    assert chosen.get("CMAKE_CUDA_ARCHITECTURES") == architectures
    assert (chosen.get("TANDEM_CUDA") == "OFF") == (toolkit is None)


def test_a_driver_that_is_too_old_is_refused(folder):
    assert "470" in choose(folder, "auto", 10020, [37], ["11.4"], status=1).stderr


def test_a_toolkit_named_by_hand_is_never_replaced(folder):
    result = choose(folder, "auto", 11040, [37], ["11.4"], env={"CUDACXX": "cuda 13.0/bin/nvcc"}, status=1)
    assert "CUDACXX=cuda 13.0/bin/nvcc" in result.stderr


def test_a_named_toolkit_that_fails_its_trial_says_why(folder):
    result = choose(folder, "k80", 11040, [37], [], env={"CUDACXX": "cuda 11.6/bin/nvcc"}, status=1)
    assert "parameter packs" in result.stderr
    assert "CUDAHOSTCXX" in result.stderr


@pytest.mark.parametrize(("toolkit", "compiler"), [("11.8", "portable"), ("11.4", "portable-gcc10")])
def test_ubuntu_gets_a_compiler_that_its_toolkit_accepts(folder, toolkit, compiler):
    options = choose(folder, "auto", 11040, [37, 37], [toolkit], UBUNTU).stdout
    assert f"CUDA_COMPILER=cuda {toolkit}/" in options
    assert f"HOST_COMPILER={folder}/cache/{compiler}/bin/" in options


@pytest.mark.parametrize("version", ["11.4.152", "11.7.99", "11.8.89", "12.4.131", "13.0.88", "13.1.80"])
def test_only_a_tried_toolkit_stops_at_a_warning(folder, version):
    script = folder / "show.cmake"
    choice = TOOLS.parent / "third_party" / "cuda_warnings.cmake"
    script.write_text(f'include("{choice}")\nmessage("${{TANDEM_CUDA_WARNINGS}}")\n')
    flags = run("cmake", f"-DCUDAToolkit_VERSION={version}", "-P", script).stderr
    assert "-Wall" in flags
    assert ("-Werror" in flags) == (version in ("11.8.89", "13.0.88"))


def test_ubuntu_without_a_toolkit_is_told_how_to_get_one(folder):
    assert "--toolkit" in choose(folder, "auto", 11040, [37, 37], ["12.4"], UBUNTU, status=1).stderr


@pytest.mark.parametrize(("installed", "fetches"), [([], False), (["12.4"], False), (["12.4", "11.4"], True)])
def test_a_k80_build_on_ubuntu_fetches_no_compiler_without_a_toolkit(folder, installed, fetches):
    machine = UBUNTU.replace("need_host_toolchain", "check_toolkit_in_reach k80; need_host_toolchain")
    result = choose(folder, "k80", 11040, [37, 37], installed, machine, status=0 if fetches else 1)
    assert (folder / "cache" / "portable").exists() == fetches
    assert ("--toolkit" in result.stderr) != fetches


def test_an_unknown_toolchain_is_refused(folder):
    result = setup_steps(folder, "need_host_toolchain", {"TANDEM_TOOLCHAIN": "mine"}, status=1)
    assert "system or portable" in result.stderr


def test_a_download_is_redone_only_if_it_broke_off_or_its_recipe_changed(folder):
    def provide(recipe, middle=":", status=0):
        fill = f'fill() {{ mkdir "$1"; {middle}; echo filled; }}'
        return setup_steps(folder, f'{fill}; provide "$CACHE/thing" {recipe} fill', status=status).stdout

    assert provide("one", middle="false", status=1) == ""
    assert provide("one") == "filled\n"
    assert provide("one") == ""
    assert provide("two", middle="false", status=1) == ""
    assert provide("one") == "filled\n"


def summarize(folder, cases, exit_status):
    (folder / "report.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    return run(sys.executable, TOOLS / "checks" / "summarize.py", "--run", folder, exit_status, status=None)


PASS = '<testcase classname="Suite" name="Passes"/>'
SKIP = '<testcase classname="Suite" name="Skips"><skipped message="a.cc:1&#10;no GPU"/></testcase>'
FAIL = '<testcase classname="Suite" name="Fails"><failure/></testcase>'


@pytest.mark.parametrize(
    ("cases", "exit_status", "closing"),
    [
        (PASS + PASS + SKIP, 0, "2 passed, 0 failed, 1 skipped"),
        (PASS + FAIL + SKIP, 1, "1 passed, 1 failed, 1 skipped"),
        (PASS + SKIP, 8, "1 passed, 1 failed, 1 skipped"),
        (SKIP, 0, "0 passed, 1 failed, 1 skipped"),
    ],
    ids=["passing", "failing", "crashed_without_a_report", "nothing_ran"],
)
def test_the_summary_hides_nothing(folder, cases, exit_status, closing):
    result = summarize(folder, cases, exit_status)
    assert result.stdout.splitlines()[-1] == closing
    assert "Skipped (no GPU):\n  Suite.Skips\n" in result.stdout
    assert (result.returncode == 0) == (" 0 failed" in closing)
