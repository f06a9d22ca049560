"""What `cmake --install` and CPack make of the build, used from outside the checkout."""

import re
import shutil
import sys

import pytest

from conftest import ROOT
from harness.program import Tandem, run

COUNT = ["--raw", "-p", "Count:", "--temp", 0, "--repeat-penalty", 1, "-n", 16, "--dies", "cpu:2"]
PUBLIC_TEXT = {
    "byte_bpe",
    "merger",
    "sentence_piece",
    "special_tokens",
    "tokenizer",
    "vocabulary",
    "word_splitter",
}
PUBLIC_TEXT |= {"chat_prompt", "chat_request", "chat_template", "request_json", "text_file", "utf8"}
PUBLIC_TEXT |= {"reply_parser", "reply_stops", "reply_tags", "reply_tools"}


@pytest.fixture(scope="module")
def build(tandem):
    if not (tandem.path.parent / "cmake_install.cmake").exists():
        pytest.skip("TANDEM_BIN is not in its build folder")
    return tandem.path.parent


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


def test_the_installed_program_answers_as_the_built_one(tandem, prefix, tiny_model, tmp_path):
    installed = Tandem(prefix / "bin" / "tandem")
    command = ["run", tiny_model("qwen35moe"), *COUNT]
    assert installed(*command, cwd=tmp_path).stdout == tandem(*command).stdout != ""
    assert installed("--version").stdout == tandem("--version").stdout
    for program in (tandem, installed):
        search_path = re.search(r"PATH\).*\[(.*)\]", run("readelf", "--dynamic", program.path).stdout)[1]
        assert str(ROOT) not in search_path
        assert "" not in search_path.split(":"), "libraries would be loaded from the current folder"
    for file in (prefix / "lib" / "cmake").rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), file


def build_example(name, prefix, tmp_path):
    source = shutil.copytree(ROOT / "examples" / name, tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    built = run("cmake", "--build", tmp_path, status=None, timeout=900)
    assert built.returncode == 0, built.stdout


def test_only_public_headers_are_installed(prefix):
    folders = {path.parent.name for path in (prefix / "include").rglob("*.h")}
    assert {"runtime", "text"} <= folders
    assert not folders & {"execute", "startup", "store", "cuda", "cpu", "hub"}
    text = {path.stem for path in (prefix / "include" / "tandem" / "models" / "text").glob("*.h")}
    sources = "".join(path.read_text() for path in (prefix / "include").rglob("*.h"))
    included = set(re.findall(r'#include "((?:comm|kernels|models|runtime)/\S+)"', sources))
    assert [name for name in included if not (prefix / "include" / "tandem" / name).exists()] == []
    assert {name for name in text if f"models/text/{name}.h" not in included} <= PUBLIC_TEXT <= text
    assert not text & {
        "merge_table",
        "normalizer",
        "bare_arguments",
        "chat_marks",
        "reply_pattern",
        "reply_values",
    }
    named = re.findall(
        r"`((?:comm|kernels|models|runtime)/\S+\.h)`", (ROOT / "docs" / "faults.md").read_text()
    )
    assert len(named) >= 5
    assert [name for name in named if not (prefix / "include" / "tandem" / name).exists()] == []


def test_another_project_chats(prefix, smollm2, tmp_path):
    build_example("chat", prefix, tmp_path)
    replies = run(tmp_path / "chat", smollm2, "What is the capital of France?", "And of Italy?").stdout
    assert re.search(r"Paris.*\(0 tokens reused\).*Rome.*\([1-9]\d+ tokens reused\)", replies, re.DOTALL)


def test_another_project_uses_the_engine(prefix, smollm2, tmp_path):
    build_example("generate", prefix, tmp_path)
    assert "Paris" in run(tmp_path / "generate", smollm2, "The capital of France is").stdout
    assert "absent.gguf" in run(tmp_path / "generate", "absent.gguf", "a", status=1).stderr


def complete(prefix, *words):
    script = """
        . "$0"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        [[ $(complete -p tandem) =~ -F\\ ([^ ]+) ]] && "${BASH_REMATCH[1]}" "$1"
        echo "${COMPREPLY[@]}"
    """
    completion = prefix / "share" / "bash-completion" / "completions" / "tandem"
    return run("bash", "-c", script, completion, prefix / "bin" / "tandem", *words).stdout.split()


def test_completion_offers_every_command_and_flag(tandem, prefix):
    commands = re.search("the commands are (.*)", tandem("nothing", status=2).stderr)[1].split(", ")
    assert complete(prefix, "") == commands
    assert complete(prefix, "tok") == ["tokenize"]
    assert complete(prefix, "--") == ["--help", "--version"]
    assert complete(prefix, "run", "model", "--sche") == ["--scheme"]
    assert complete(prefix, "run", "mod") == complete(prefix, "nothing", "--") == []
    for command in commands:
        lines = tandem(command, "--help").stdout.splitlines()
        names = [line.split()[0].split(",") for line in lines if line.startswith("  -")]
        assert complete(prefix, command, "-") == [n for each in names for n in each if n.startswith("--")]


def test_systemd_accepts_the_unit(prefix, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = (prefix / "lib" / "systemd" / "system" / "tandem.service").read_text()
    # systemd looks for programs in the system's folders only.
    unit = unit.replace("ExecStart=tandem ", f'ExecStart="{prefix}/bin/tandem" ')
    (tmp_path / "tandem.service").write_text(re.sub(r"\+nvidia-\w+", "+true", unit))
    assert "tandem.service" not in run("systemd-analyze", "verify", tmp_path / "tandem.service").stderr


@pytest.mark.full
def test_both_packages_hold_a_working_program(tandem, build, tiny_model, tmp_path):
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path, timeout=900)
    (deb,), (tarball,) = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    assert "libabsl" in depends
    assert "nvidia" not in depends
    assert "mpi" not in depends
    run("dpkg-deb", "--extract", deb, tmp_path)
    run("tar", "-xf", tarball, "-C", tmp_path)
    programs = list(tmp_path.glob("*/bin/tandem"))
    assert len(programs) == 2
    command = ["run", tiny_model("qwen35moe"), *COUNT]
    assert {run(program, *command).stdout for program in programs} == {tandem(*command).stdout}


def link(output, source, *flags, version=None):
    if version:
        (output.parent / "versions").write_text(f"{version} {{ global: *; }};")
        flags += ("-shared", f"-Wl,-soname,{output.name},--version-script={output.parent / 'versions'}")
    run("gcc", "-nostdlib", "-fPIC", "-o", output, "-xc", "-", "-xnone", *flags, input=source)


@pytest.mark.parametrize(
    ("glibc", "bundled", "search_path", "fault"),
    [
        ("GLIBC_2.4", "OWN_2", "$ORIGIN/../lib", None),
        ("GLIBC_2.31", "OWN_2", "$ORIGIN/../lib", None),
        ("GLIBC_2.32", "OWN_2", "$ORIGIN/../lib", "newer libc.so.6, for GLIBC_2.32"),
        ("GLIBC_ABI_DT_RELR", "OWN_2", "$ORIGIN/../lib", "newer libc.so.6"),
        ("GLIBC_2.31", "OWN_1", "$ORIGIN/../lib", "newer libown.so, for OWN_2"),
        ("GLIBC_2.31", "OWN_2", "$ORIGIN", "libown.so, which it would not find"),
        ("GLIBC_2.31", "OWN_2", "/opt:$ORIGIN/../lib", "in /opt, outside"),
        ("GLIBC_2.31", "OWN_2", "$ORIGIN/../lib:", "in ., outside"),
    ],
)
def test_the_tarball_check_finds_what_an_old_system_lacks(tmp_path, glibc, bundled, search_path, fault):
    tarball = tmp_path / "tarball"
    for folder in ("bin", "lib"):
        (tarball / folder).mkdir(parents=True)
    link(tmp_path / "libc.so.6", "void a() {}", version=glibc)
    link(tmp_path / "libown.so", "void b() {}", version="OWN_2")
    link(tarball / "lib" / "libown.so", "void b() {}", version=bundled)
    flags = [tmp_path / "libc.so.6", tmp_path / "libown.so", f"-Wl,-rpath,{search_path}"]
    link(tarball / "bin" / "tandem", "void a(), b(); void _start() { a(); b(); }", *flags)
    result = run(sys.executable, ROOT / "tools" / "checks" / "portable.py", tarball, status=int(bool(fault)))
    assert (fault or "2 programs and libraries") in result.stdout
