"""The set-up steps and the test summary, against a pretend driver and pretend toolkits."""

import shutil
import sys
from pathlib import Path

import pytest

from harness.program import run

TOOLS = Path(__file__).resolve().parents[2] / "tools"

TOOLKITS = {
    "11.2": [35, 37, 50, 52, 61, 75, 86],
    "11.4": [35, 37, 50, 52, 61, 75, 86],
    "11.6": [35, 37, 50, 52, 61, 75, 86],
    "11.8": [35, 37, 50, 52, 61, 70, 75, 86, 90],
    "12.4": [50, 52, 61, 70, 75, 86, 90],
    "12.9": [50, 52, 61, 70, 75, 86, 90, 100, 120, 121],
    "13.0": [75, 86, 90, 100, 120, 121],
}
# As MOCK_GPUS of tools/checks/mock_driver.cc has them.
K80 = ["37 11 Tesla K80"] * 2
GTX680, M40, P40, GT1030, V100 = "30 2 GTX 680", "52 24 M40", "61 24 P40", "61 2 GT 1030", "70 32 V100"
RTX3060, RTX3090, H100, RTX5090 = "86 12 RTX 3060", "86 24 RTX 3090", "90 80 H100", "120 32 RTX 5090"
OLD_NCCL, NEW_NCCL = "nccl=2.22.3.1=hee583db_0", "nccl=2.26.5.1=ha44e49d_0"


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
# Downloads are put in place at once, and each folder's stamp tells what was asked for.
OFFLINE = """
    need_packages() { :; }
    uname() { echo x86_64; }
    apt-get() { :; }
    unpack_cuda11() { cp -r "cuda 11.8" "$1"; }
    unpack_page_libraries() { mkdir "$1"; }
    conda_create() {
      case ${*: -1} in
        "$CUDA12") cp -r "cuda 12.9" "$CUDA12" ;;
        *) mkdir -p "${*: -1}/bin" && ln -s "$(command -v g++)" "${*: -1}/$PORTABLE_CXX" ;;
      esac
    }
    has_own_nccl() { false; }
    has_mpi() { false; }
    PCI_DEVICES=bus
"""
UBUNTU = """
    distribution() { echo ubuntu 20.04; }
    gcc_major_version() { echo 11; }
    need_host_toolchain
"""
WITHOUT_APT = 'has() { [[ $1 != apt-get ]] && command -v "$1" >/dev/null; }\n'


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A folder with the mock driver, and a cache that holds the program which asks it."""
    folder = tmp_path_factory.mktemp("driver")
    run("g++", "-shared", "-fPIC", TOOLS / "checks" / "mock_driver.cc", "-o", folder / "libcuda.so.1")
    setup_steps(folder, "find_cards", {"LD_LIBRARY_PATH": folder})
    return folder


@pytest.fixture
def choose(folder, compiled):
    """Runs choose_toolchain on a machine with that driver, those GPUs and those toolkits."""
    shutil.copytree(compiled / "cache", folder / "cache")
    for version, known in TOOLKITS.items():
        nvcc = folder / f"cuda {version}" / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(NVCC.format(version=version, codes=" ".join(f"sm_{card}" for card in known)))
        nvcc.chmod(0o755)

    def run_steps(mode, driver, gpus, installed, machine="", env=None, **options):
        script = f"""
            installed_toolkits() {{ for v in {" ".join(installed)}; do echo "cuda $v/bin/nvcc"; done; }}
            {OFFLINE}
            {machine}
            choose_toolchain {mode}
            printf '%s\\n' "BUILD=${{BUILD##*/}}" "${{CUDA_OPTIONS[@]}}"
        """
        mock = {"LD_LIBRARY_PATH": compiled, "MOCK_DRIVER": driver, "MOCK_GPUS": ",".join(gpus)}
        return setup_steps(folder, script, mock | (env or {}), **options)

    return run_steps


def settings_of(result):
    return dict(line.removeprefix("-D").split("=", 1) for line in result.stdout.splitlines())


def nccl_of(settings):
    folder = settings.get("TANDEM_NCCL_DIR")
    return folder and (Path(folder).parent / ".complete").read_text().split()[-1]


# A toolkit "cuda 12.4" is an installed one, and "cuda-12.9" a fetched one.
@pytest.mark.parametrize(
    ("mode", "driver", "gpus", "installed", "toolkit", "architectures", "nccl"),
    [
        ("auto", 11040, K80, [], "cuda-11.8", "37-real", OLD_NCCL),
        ("auto", 11040, [*K80, GTX680], ["12.4", "11.2", "11.4"], "cuda 11.4", "37-real", OLD_NCCL),
        ("auto", 11040, [P40, *K80], ["12.4"], "cuda-11.8", "37-real;61-real", OLD_NCCL),
        ("auto", 11040, K80, ["11.6", "11.4"], "cuda 11.4", "37-real", OLD_NCCL),
        ("auto", 11040, K80, ["11.6"], "cuda-11.8", "37-real", OLD_NCCL),
        ("auto", 13000, [M40, M40], [], "cuda-12.9", "52-real", OLD_NCCL),
        ("auto", 12040, [M40, M40], ["12.4"], "cuda 12.4", "52-real", OLD_NCCL),
        ("auto", 13000, [P40, P40], ["13.0"], "cuda-12.9", "61-real", NEW_NCCL),
        ("auto", 11040, [P40, P40], ["12.4"], "cuda-11.8", "61-real", OLD_NCCL),
        ("auto", 12000, [V100], ["13.0"], "cuda-12.9", "70-real", NEW_NCCL),
        ("auto", 13000, [GT1030, RTX3090, RTX3090], ["13.0"], "cuda 13.0", "86-real", NEW_NCCL),
        ("auto", 13000, [GT1030, RTX3090], ["13.0", "12.4"], "cuda 12.4", "61-real;86-real", NEW_NCCL),
        ("auto", 13000, [GT1030, RTX3090], [], "cuda-12.9", "61-real;86-real", NEW_NCCL),
        ("auto", 13000, [RTX3060, P40], ["13.0"], "cuda-12.9", "61-real;86-real", NEW_NCCL),
        ("auto", 13000, [P40, *[RTX3060] * 3], ["13.0"], "cuda 13.0", "86-real", NEW_NCCL),
        (
            "auto",
            13000,
            [RTX3090, P40],
            ["13.0"],
            "cuda-12.9",
            "61-real;86-real",
            NEW_NCCL,
        ),  # A tie: by name.
        ("auto", 12020, [RTX3090], ["13.0", "12.4"], "cuda 12.4", "86-real", None),
        ("auto", 13000, [H100], ["13.0", "12.4"], "cuda 13.0", "90-real", None),
        ("auto", 12080, [RTX5090], [], "cuda-12.9", "120-real", NEW_NCCL),
        ("auto", 13000, [RTX5090], ["12.4"], "cuda-12.9", "120-real", NEW_NCCL),
        ("auto", 14000, ["140 48 Future"], ["13.0"], "cuda 13.0", "121-virtual", None),
        ("auto", None, [], ["13.0"], "cuda 13.0", None, None),
        ("auto", 10020, [GTX680], [], None, None, None),
        ("auto", None, [], [], None, None, None),
        ("k80", None, [], ["13.0"], "cuda-11.8", "37-real", OLD_NCCL),
        ("k80", 13000, [RTX5090], ["13.0"], "cuda-11.8", "37-real;90-virtual", OLD_NCCL),
        ("cpu", 13000, [H100], ["13.0"], None, None, None),
        ("120,61", 11040, K80, ["12.4"], "cuda-12.9", "61-real;120-real", NEW_NCCL),
        ("86,52", None, [], [], "cuda-12.9", "52-real;86-real", OLD_NCCL),
        ("61,37", 13000, [H100], ["13.0"], "cuda-11.8", "37-real;61-real", OLD_NCCL),
    ],
)
def test_the_toolkit_suits_the_machine(choose, mode, driver, gpus, installed, toolkit, architectures, nccl):
    chosen = settings_of(choose(mode, driver, gpus, installed))
    is_k80 = mode == "k80" or (mode == "auto" and K80[0] in gpus)
    assert chosen["BUILD"] == ("build-k80" if is_k80 else "build")
    nvcc = chosen.get("CMAKE_CUDA_COMPILER")
    assert (nvcc and Path(nvcc).parts[-3]) == toolkit
    assert chosen.get("CMAKE_CUDA_ARCHITECTURES") == architectures
    assert (chosen.get("TANDEM_CUDA") == "OFF") == (toolkit is None)
    assert nccl_of(chosen) == nccl


@pytest.mark.parametrize(("gpu", "nccl"), [(M40, OLD_NCCL), (P40, None)])
def test_the_machines_own_nccl_is_kept_if_the_cards_have_memory_pools(choose, gpu, nccl):
    result = choose("auto", 12040, [gpu, gpu], ["12.4"], "has_own_nccl() { true; }")
    assert nccl_of(settings_of(result)) == nccl


@pytest.mark.parametrize(("mpi", "nccl"), [("true", NEW_NCCL), ("false", None)])
def test_one_card_gets_an_nccl_if_it_may_join_a_cluster(choose, mpi, nccl):
    result = choose("auto", 12040, [P40], ["12.4"], f"has_mpi() {{ {mpi}; }}")
    assert nccl_of(settings_of(result)) == nccl


def test_an_nccl_is_found_where_the_loader_looks(folder, compiled):
    (folder / "libnccl.so.2").write_text("not a library")  # It hides the machine's own.
    setup_steps(folder, "NVCC=true; has_own_nccl", {"LD_LIBRARY_PATH": folder}, status=1)
    shutil.copy(compiled / "libcuda.so.1", folder / "libnccl.so.2")
    setup_steps(folder, "NVCC=true; has_own_nccl", {"LD_LIBRARY_PATH": folder})


def test_a_card_that_gets_no_code_is_named(choose):
    messages = choose("auto", 13000, [GT1030, RTX3090, RTX3090], ["13.0"]).stderr
    assert "leaving out the card of sm_61" in messages
    assert "K80" not in messages


@pytest.mark.parametrize("cards", ["37,120", "61,63"])
def test_a_package_has_machine_code_for_all_its_cards(choose, cards):
    assert f"no machine code for sm_{cards[3:]}" in choose(cards, None, [], [], status=1).stderr


@pytest.mark.parametrize("cards", [["sm_61"], ["6.1"], ["30"], ["61,"], ["61", "86"]])
def test_a_misspelt_list_of_cards_is_refused_at_once(folder, cards):
    result = run(TOOLS / "package.sh", "--portable", *cards, env={"TANDEM_CACHE": folder}, status=2)
    assert "such as 61,86" in result.stderr
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    ("gpu", "advice"), [(K80[0], "driver 470,"), (P40, "to 580,"), (RTX3090, "525 or later")]
)
def test_a_driver_that_is_too_old_is_refused(choose, gpu, advice):
    assert advice in choose("auto", 11020, [gpu], ["11.4"], status=1).stderr


@pytest.mark.parametrize(
    ("device_id", "driver", "gpus", "advice"),
    [
        ("0x102d", None, [], "driver 470,"),  # K80
        ("0x102d", 12040, [GT1030], "driver 470,"),
        ("0x102d", 11040, [GT1030], None),  # Hidden on purpose.
        ("0x128b", None, [], "driver 470,"),  # GT 710
        ("0x1180", None, [], None),  # GTX 680, which no driver makes usable.
        ("0x17fd", None, [], "to 580,"),  # M40
        ("0x1b38", 13000, [], "proprietary kernel modules"),  # P40
        ("0x1b38", 13010, [RTX3060], "to 580,"),
        ("0x1b38", 13000, [P40], None),
        ("0x1db4", None, [], "to 580,"),  # V100
        ("0x1e04", None, [], "525 or later"),  # RTX 2080 Ti
        ("0x2684", None, [], "525 or later"),  # RTX 4090
        ("0x2b85", 12080, [], "open kernel modules"),  # RTX 5090
        ("0x2b85", 12040, [GT1030], "570 or later"),
    ],
)
def test_a_card_without_a_driver_is_told_its_own(folder, choose, device_id, driver, gpus, advice):
    for address, kind in [("0000:04:00.0", "0x030200"), ("0000:04:00.1", "0x040300")]:  # With its audio.
        (folder / "bus" / address).mkdir(parents=True)
        for name, value in {"vendor": "0x10de", "class": kind, "device": device_id}.items():
            (folder / "bus" / address / name).write_text(value + "\n")
    lines = [line for line in choose("auto", driver, gpus, []).stderr.splitlines() if "driver" in line]
    assert len(lines) == (advice is not None)
    assert all(advice in line and "0000:04:00.0" in line for line in lines)


def test_a_toolkit_named_by_hand_is_never_replaced(choose):
    named = {"CUDACXX": "cuda 13.0/bin/nvcc"}
    assert "CUDACXX=cuda 13.0/bin/nvcc" in choose("auto", 11040, K80, ["11.4"], env=named, status=1).stderr
    assert "sm_61" in choose("auto", 13000, [P40], ["12.4"], env=named, status=1).stderr
    assert "COMPILER=cuda 13.0/" in choose("auto", 13000, [GT1030, RTX3090], ["12.4"], env=named).stdout


def test_a_named_toolkit_that_fails_its_trial_says_why(choose):
    result = choose("k80", 11040, K80, [], env={"CUDACXX": "cuda 11.6/bin/nvcc"}, status=1)
    assert "parameter packs" in result.stderr
    assert "CUDAHOSTCXX" in result.stderr


@pytest.mark.parametrize(("toolkit", "compiler"), [("11.8", "portable"), ("11.4", "portable-gcc10")])
def test_ubuntu_gets_a_compiler_that_its_toolkit_accepts(folder, choose, toolkit, compiler):
    options = choose("auto", 11040, K80, [toolkit], UBUNTU).stdout
    assert f"CUDA_COMPILER=cuda {toolkit}/" in options
    assert f"HOST_COMPILER={folder}/cache/{compiler}/bin/" in options


@pytest.mark.parametrize(
    ("machine", "toolkit"), [(UBUNTU, "cuda-apt"), ("", "cuda 12.4")], ids=["portable", "system"]
)
def test_only_the_portable_compiler_gets_links_to_the_toolkit_of_apt(choose, machine, toolkit):
    from_apt = """
        dpkg-query() { echo "nvidia-cuda-toolkit: $2"; }
        link_apt_toolkit() { cp -r "cuda 12.4" "$1"; }
    """
    chosen = settings_of(choose("auto", 12040, [RTX3090], ["12.4"], from_apt + machine))
    assert Path(chosen["CMAKE_CUDA_COMPILER"]).parts[-3] == toolkit


@pytest.mark.parametrize("version", ["11.4.152", "11.7.99", "11.8.89", "12.4.131", "13.0.88", "13.1.80"])
def test_only_a_tried_toolkit_stops_at_a_warning(folder, version):
    script = folder / "show.cmake"
    choice = TOOLS.parent / "third_party" / "cuda_warnings.cmake"
    script.write_text(f'include("{choice}")\nmessage("${{TANDEM_CUDA_WARNINGS}}")\n')
    flags = run("cmake", f"-DCUDAToolkit_VERSION={version}", "-P", script).stderr
    assert "-Wall" in flags
    assert ("-Werror" in flags) == (version in ("11.8.89", "13.0.88"))


def test_without_apt_an_old_driver_is_told_the_way_out_for_its_card(choose):
    messages = choose("auto", 11040, [P40, P40], ["12.4"], WITHOUT_APT, status=1).stderr
    assert "from 525 to 580" in messages
    assert "K80" not in messages


@pytest.mark.parametrize(
    ("system", "installed", "fetches"),
    [("", [], True), (WITHOUT_APT, ["12.4"], False), (WITHOUT_APT, ["12.4", "11.4"], True)],
    ids=["apt", "no_way", "installed"],
)
def test_a_k80_build_fetches_no_compiler_without_a_way_to_a_toolkit(
    folder, choose, system, installed, fetches
):
    machine = system + UBUNTU.replace(
        "need_host_toolchain", "check_toolkit_in_reach k80; need_host_toolchain"
    )
    result = choose("k80", 11040, K80, installed, machine, status=0 if fetches else 1)
    assert (folder / "cache" / "portable").exists() == fetches
    assert ("--toolkit" in result.stderr) != fetches


@pytest.mark.parametrize("has_debians_keys", [True, False])
def test_unsigned_packages_must_match_their_checksums(folder, has_debians_keys):
    script = f"""
        debian12_sources() {{ {"echo deb mirror bookworm non-free" if has_debians_keys else ":"}; }}
        debian_mirror() {{ echo mirror; }}
        apt-get() {{ [[ $* != *download* ]] || cut -c67- <<<"$CUDA11_SHA256" | xargs touch; }}
        download_cuda11 "$CACHE"
    """
    result = setup_steps(folder, script, status=0 if has_debians_keys else 1)
    assert ("not the expected ones" in result.stderr) != has_debians_keys
    assert ("trusted=yes" in (folder / "cache" / "sources.list").read_text()) != has_debians_keys


@pytest.mark.parametrize("system", ["", WITHOUT_APT], ids=["wrong_checksums", "no_apt"])
def test_a_build_goes_on_without_the_pages_libraries_and_says_so(folder, system):
    script = f"""
        {system}
        debian12_sources() {{ :; }}
        debian_mirror() {{ echo mirror; }}
        apt-get() {{ [[ $* != *download* ]] || cut -c67- <<<"$PAGE_SHA256" | xargs touch; }}
        want_page_libraries
    """
    result = setup_steps(folder, script)
    assert result.stdout == ""
    assert ("only with apt" if system else "not the expected ones") in result.stderr
    assert "plain text" in result.stderr


def test_a_conda_client_is_not_told_of_this_machines_driver(folder):
    client = folder / "client"
    client.write_text('#!/bin/sh\necho "driver: [${CONDA_OVERRIDE_CUDA-detected}]"\n')
    client.chmod(0o755)
    result = setup_steps(folder, "conda_client() { echo ./client; }; conda_create cuda-version=12.9 prefix")
    assert "driver: []" in result.stderr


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
