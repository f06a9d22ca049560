"""Several ranks under mpirun: the results of one process, the refusals, and ranks that die or stop."""

import concurrent.futures
import ctypes
import json
import os
import re
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from conftest import unavailable
from harness import full_size, ranks
from harness.edited_gguf import EditedGguf
from harness.logits import EXACT_TOLERANCE, random_ids
from harness.program import Tandem, run, started, wait_until
from harness.ranks import MPIRUN, RankServer, launch
from harness.server import Server, eventually, read_answer

ONE = ["--dies", "cpu:1", "--threads", 1]
SMALL = {"width": 64, "ffn": 64, "shared_ffn": 64, "key_heads": 2, "value_heads": 4, "layers": 4}
ENDLESS = ["--temp", 0, "--ignore-eos"]


@pytest.fixture(scope="module", autouse=True)
def _mpi(tandem: Tandem) -> None:
    if not shutil.which("mpirun") or not (tandem.path.parent / "libtandem_mpi.so").exists():
        unavailable("needs Open MPI, and a build with it")


@pytest.fixture(scope="module")
def hybrid(tandem: Tandem, tiny_model: Callable[..., Path], tmp_path_factory: pytest.TempPathFactory) -> Path:
    """It has experts, recurrent states and an MTP block."""
    path = tmp_path_factory.mktemp("mtp") / "m.gguf"
    tandem("synth", path, "--like", tiny_model("qwen35moe", **SMALL), "--mtp", "--type", "F32")
    return path


def alike(count: int, *command: object) -> list[object]:
    return [*MPIRUN, "-n", count, *command]


@pytest.mark.parametrize(
    ("dies", "flags", "chosen"),
    [
        ([1, 1], [], "--scheme layer"),
        ([1, 1, 1], [], "--scheme layer"),
        ([2, 1], [], "--scheme layer"),
        ([2, 2], ["--scheme", "tp"], "--tp-size 2"),
        ([1, 1], ["--scheme", "tp"], ""),
        ([1, 2], ["--scheme", "tp"], "--tp-size 3"),
        ([1, 2, 1], ["--tp-size", 2], "--scheme tp"),
    ],
)
def test_ranks_give_the_logits_of_one_process(
    tandem: Tandem, tiny_model: Callable[..., Path], dies: list[int], flags: list[object], chosen: str
) -> None:
    model, ids = tiny_model("qwen35moe", **SMALL), random_ids(60)
    exact = ["--math", "exact", "--chunk", 20, "--prefill", 50]
    expected = tandem.logits(model, ids, *ONE, *exact)
    assert expected.std(axis=0).mean() > 100 * EXACT_TOLERANCE
    commands = [[tandem.path, "score", model, "--dies", f"cpu:{count}", *exact, *flags] for count in dies]
    logits, log = ranks.logits(ids, *commands)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=EXACT_TOLERANCE, equal_nan=False)
    assert f"auto: {chosen}" in log
    held = re.findall(r"on rank (\d) \(.*\): weights", log)
    assert list(map(int, held)) == [rank for rank, count in enumerate(dies) for _ in range(count)]


def test_two_gpu_processes_give_them_through_nccl(
    tandem: Tandem, tiny_model: Callable[..., Path], dies: str
) -> None:
    if dies.startswith("cpu"):
        pytest.skip("NCCL needs a GPU")
    model, ids = tiny_model("qwen35moe"), random_ids(60)
    exact = ["--dies", "cuda:0", "--math", "exact", "--chunk", 20, "--prefill", 50]
    expected = tandem.logits(model, ids, *exact)
    # Under names of their own, two ranks may share a GPU, and talk through sockets.
    for scheme in ["layer", "tp"]:
        command = [tandem.path, "score", model, *exact, "--scheme", scheme]
        logits, log = ranks.logits(ids, *[["env", f"NCCL_HOSTID={name}", *command] for name in "ab"])
        np.testing.assert_allclose(logits, expected, rtol=0, atol=EXACT_TOLERANCE, equal_nan=False)
        assert "sockets (NET)" in log


@pytest.mark.parametrize("scheme", ["layer", "tp"])
def test_a_reply_with_drafts_is_the_same_and_its_report_has_every_die(
    tandem: Tandem, hybrid: Path, tmp_path: Path, scheme: str
) -> None:
    command = ["run", hybrid, "--raw", "-p", "ab" * 20, "-n", 40, *ENDLESS, "--math", "exact"]
    command += ["--scheme", scheme, "--repeat-penalty", 1.1]
    expected = tandem(*command, "--dies", "cpu:2", "--draft", "off").stdout
    command += ["--draft", "mtp", "--draft-tokens", 3, "--report", tmp_path / "r.json"]
    done = run(*alike(2, tandem.path, *command, *ONE))
    # mpirun gives a rank a terminal, for which control characters are spelt out.
    assert re.sub(r"\\u(00..)", lambda code: chr(int(code[1], 16)), done.stdout) == expected != ""
    assert f"{scheme} over 2 dies of 2 ranks" in done.stderr

    report = json.loads((tmp_path / "r.json").read_text())
    assert report["summary"]["drafted"] > report["summary"]["accepted"], "nothing was rolled back"
    assert [die["rank"] for die in report["dies"]] == [0, 1]
    assert all(die["memory_gb_per_s"] > 0 for die in report["dies"])
    lanes = report["breakdown"]["dies"]
    assert all(lane["compute_ms"] > 0 and lane["transfer_ms"] > 0 for lane in lanes)
    totals = [lane["compute_ms"] + lane["transfer_ms"] + lane["wait_ms"] for lane in lanes]
    assert totals[0] == pytest.approx(totals[1], abs=1e-3)
    assert "die 1 on rank 1" in tandem("report", tmp_path / "r.json").stdout


def test_each_rank_keeps_its_own_experts_in_host_memory(tandem: Tandem, hybrid: Path, tmp_path: Path) -> None:
    command = ["run", hybrid, "--raw", "-p", "ab" * 50, "-n", 10, *ENDLESS, "--math", "exact", *ONE]
    tandem(*command, "--report", tmp_path / "one.json")
    log = run(*alike(2, tandem.path, *command, "--host-experts", 4, "--report", tmp_path / "two.json")).stderr
    assert re.findall(r"on rank (\d) \(.*\): experts in host memory", log) == ["0", "1"]
    one, two = (json.loads((tmp_path / name).read_text()) for name in ["one.json", "two.json"])
    assert [token["id"] for token in two["tokens"]] == [token["id"] for token in one["tokens"]]
    assert all(ms > 0 for ms in two["breakdown"]["host"]["layers_ms"])


def test_plan_predicts_a_cluster_from_its_network(tandem: Tandem, tmp_path: Path) -> None:
    command = ["plan", full_size.write(tmp_path / "35b.gguf", "Qwen3.5-35B-A3B", "Q8_0"), "--profile", "k80"]
    slow, fast = (
        json.loads(tandem(*command, "--machines", 2, *network, "--json", "-").stdout)
        for network in [[], ["--network-gbit", 10, "--network-us", 30]]
    )
    assert (fast["ranks"], fast["network"]) == (2, {"gbit_per_s": 10, "latency_us": 30})
    assert (fast["config"]["tp_size"], len(fast["dies"]), fast["host_bytes"]) == (2, 4, 0)
    assert fast["predicted_ms"] < slow["predicted_ms"] - 2 * 0.070
    assert fast["predicted_prefill_tokens_per_s"] > slow["predicted_prefill_tokens_per_s"]
    for flags, cause in [
        (["--network-gbit", 10], "add --machines"),
        (["--machines", 9], "makes 18 dies"),
        (["--machines", 2, "--scheme", "stream"], "cannot span ranks"),
    ]:
        assert cause in tandem(*command, *flags, status=2).stderr


def test_bench_prints_one_table(tandem: Tandem, hybrid: Path) -> None:
    tests = ["--pp", 40, "--tg", 4, "--parallel", "1,20", "--verify", 3, "--reps", 1]
    table = run(*alike(2, tandem.path, "bench", hybrid, *ONE, *tests)).stdout
    assert (table.count("tok/s"), table.count("pp40"), table.count("tg4")) == (1, 2, 2)


def converse(server: Server) -> tuple[list[str], list[float]]:
    """Six chats take turns, three at a time, in a pool that holds fewer; then a format and an embedding."""

    def complete(prompt: str, **fields: object) -> tuple[str, int]:
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0} | fields
        answer = server.ask("/v1/completions", body).json()
        return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompts = [f"Chat {chat} says hello. " * 18 for chat in range(6)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first = list(pool.map(complete, prompts))
        second = list(pool.map(complete, prompts))
    assert all(cached > 0 for _, cached in second)
    assert server.metric("cache_host_bytes") > server.metric("snapshot_bytes") > 0
    digits, _ = complete("A number:", grammar="root ::= [0-9]{6}", max_tokens=20)
    assert re.fullmatch(r"\d{6}", digits)
    embedding = server.ask("/v1/embeddings", {"input": prompts[0]}).json()["data"][0]["embedding"]
    return [text for text, _ in first + second] + [digits], embedding


@pytest.mark.parametrize(("count", "scheme"), [(3, "layer"), (2, "tp")])
def test_a_server_answers_as_one_process_does(
    tandem: Tandem, hybrid: Path, tmp_path: Path, count: int, scheme: str
) -> None:
    model = EditedGguf(hybrid)
    model.keys["qwen35moe.pooling_type"] = 1
    path = model.save(tmp_path / "m.gguf")
    flags = ["--math", "exact", "--ctx", 512, "--cache-tokens", 1024, "--chunk", 64]
    with Server(tandem.path, path, *ONE, *flags) as server:
        expected_texts, expected_embedding = converse(server)
    with RankServer(count, tandem.path, path, *ONE, *flags, "--scheme", scheme) as server:
        texts, embedding = converse(server)
        first, *others = map(ranks.listening_ports, server.pids)
        assert server.port in first
        assert {len(ports) for ports in others} == {len(first) - 1}, "the rest are MPI's own"
    assert texts == expected_texts
    assert embedding == pytest.approx(expected_embedding, abs=1e-4)


def test_ctrl_c_ends_a_prompt_on_every_rank(tandem: Tandem, tiny_model: Callable[..., Path]) -> None:
    """As srun sends it. The ranks must stop at the same chunk, or one would time out."""
    command = ["run", tiny_model("qwen3"), "--raw", "-p", "1" * 100_000, "--ctx", 2**17, "--chunk", 32, *ONE]
    with started(*alike(3, tandem.path, *command)) as job:
        assert any(b"on rank 2" in line for line in job.stderr)
        pids = ranks.pids_of(job.pid)
        wait_until(
            lambda: len(os.listdir(f"/proc/{pids[0]}/task")) > len(os.listdir(f"/proc/{pids[1]}/task")), job
        )
        busy = processor_ticks(pids[2])
        wait_until(lambda: processor_ticks(pids[2]) > busy + 10, job)
        for pid in pids:
            os.kill(pid, signal.SIGINT)
        errors = job.communicate(timeout=120)[1].decode()
    assert job.returncode == 1
    assert " 0 generated (interrupted)" in errors
    assert re.findall("error: .*", errors) == ["error: interrupted"]


def processor_ticks(pid: int) -> int:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return int(fields[11]) + int(fields[12])


@pytest.mark.parametrize(
    ("number", "rank", "busy"),
    [
        (signal.SIGKILL, 1, True),
        (signal.SIGSTOP, 1, True),
        (signal.SIGSTOP, 2, False),
        (signal.SIGSTOP, 0, False),
    ],
    ids=["killed", "stopped", "stopped_while_idle", "rank_0_stopped"],
)
def test_a_lost_rank_is_named_and_no_process_is_left(
    tandem: Tandem, reciting_model: Path, number: int, rank: int, busy: bool
) -> None:
    named = rf"rank {rank} \(\S+\)"
    with RankServer(3, tandem.path, reciting_model, *ONE, "--timeout", 3, "--ctx", 2**17) as server:
        if busy:
            request = server.send(
                "/v1/completions", {"prompt": "Hi", "max_tokens": 10**5, "ignore_eos": True}
            )
            eventually(lambda: server.metric("requests_running") == 1)
        os.kill(server.pids[rank], number)
        if busy:
            with request:
                answer = read_answer(request)
            assert answer.status == 500
            assert re.search(named, answer.json()["error"]["message"])
        assert server.process.wait(120) != 0
        assert re.search(f"error: .*{named}", server.log())
        if number == signal.SIGSTOP and rank != 0:  # That blocks no other rank's MPI.
            assert "no longer answer:" not in server.log()
        eventually(lambda: not any(map(ranks.is_running, server.pids)))


def test_a_rank_whose_main_thread_stalls_is_named_after_rank_0s_timeout(
    tandem: Tandem, reciting_model: Path
) -> None:
    """Its heartbeat goes on. Only rank 0 is given the timeout."""
    seize, interrupt, detach = 0x4206, 0x4207, 17
    ptrace = ctypes.CDLL(None).ptrace
    second = [tandem.path, "serve", reciting_model, *ONE]
    with RankServer(1, tandem.path, reciting_model, *ONE, "--timeout", 3, ":", "-n", 1, *second) as server:
        if ptrace(seize, server.pids[1], None, None) != 0:
            pytest.skip("this system does not allow ptrace")
        try:
            assert ptrace(interrupt, server.pids[1], None, None) == 0
            os.waitpid(server.pids[1], 0)
            answer = server.ask("/v1/completions", {"prompt": "Hi"})
        finally:
            if ptrace(detach, server.pids[1], None, None) != 0:
                os.waitpid(server.pids[1], 0)
        assert answer.status == 500
        # If it was stopped within MPI, so was the heartbeat.
        cause = r"rank 1 \(\S+\)(: it has stalled between two steps for 3s| no longer answers)"
        assert re.match(cause, answer.json()["error"]["message"])
        assert server.process.wait(120) != 0


def test_each_rank_gives_its_host_experts_its_own_threads(tandem: Tandem, hybrid: Path) -> None:
    def threads_of_rank_1(of_rank_0: int) -> int:
        flags = [hybrid, "--dies", "cpu:1", "--host-experts", 4, "--threads"]
        with RankServer(
            1, tandem.path, *flags, of_rank_0, ":", "-n", 1, tandem.path, "serve", *flags, 4
        ) as server:
            return len(os.listdir(f"/proc/{server.pids[1]}/task"))

    assert threads_of_rank_1(1) == threads_of_rank_1(4)


def refusal(*commands: list[object], status: int = 1) -> str:
    done = run(*launch(*commands), status=status)
    assert done.stdout == ""
    return done.stderr


def test_another_version_is_refused(tandem: Tandem, hybrid: Path, tmp_path: Path) -> None:
    version = tandem("--version").stdout.split()[1]
    newer = "9" + version[1:]
    other = Path(shutil.copy(tandem.path, tmp_path))
    other.write_bytes(tandem.path.read_bytes().replace(f"{version}\0".encode(), f"{newer}\0".encode()))
    shutil.copy(tandem.path.parent / "libtandem_mpi.so", tmp_path)
    errors = refusal(*[[program, "run", hybrid, "-p", "Hi", *ONE] for program in (tandem.path, other)])
    assert re.search(rf"rank 1 \(\S+\) runs tandem {newer} and rank 0 \(\S+\) runs {version}", errors)


def test_another_model_or_none_is_refused(tandem: Tandem, tiny_model: Callable[..., Path]) -> None:
    for other, cause in [
        (tiny_model("qwen3", seed=1), "has another model than rank 0 .* differ in the tensor '"),
        (tiny_model("qwen3", rope_base=500.0), "differ in the setting 'qwen3.rope.freq_base'"),
        ("missing.gguf", "there is no file or folder 'missing.gguf'"),
    ]:
        errors = refusal(*[[tandem.path, "run", m, "-p", "Hi", *ONE] for m in (tiny_model("qwen3"), other)])
        assert len(re.findall("error: ", errors)) == 1, errors
        assert re.search(rf"error: rank 1 \(\S+\).*{cause}", errors)


def test_settings_that_cannot_span_ranks_are_refused(tandem: Tandem, hybrid: Path) -> None:
    command = [tandem.path, "run", hybrid, "-p", "Hi", *ONE]
    stream = [*command, "--scheme", "stream"]
    assert "--scheme stream cannot span ranks" in refusal(stream, stream, status=2)
    assert re.search(r"rank 1 \(\S+\) has --kv q8_0 and", refusal(command, [*command, "--kv", "q8_0"]))
    plan = [tandem.path, "plan", hybrid]
    assert "'plan' cannot run as 2 ranks" in refusal(plan, plan, status=2)


def test_mpi_is_needed_only_by_several_ranks(tandem: Tandem, hybrid: Path, tmp_path: Path) -> None:
    assert "libmpi" not in run("readelf", "--dynamic", tandem.path).stdout
    bare = Tandem(Path(shutil.copy(tandem.path, tmp_path)))
    command = ["run", hybrid, "-p", "Hi", "-n", 2, *ONE, *ENDLESS]
    in_a_batch_script = {"SLURM_NTASKS": 2, "OMPI_COMM_WORLD_SIZE": 1}
    assert bare(*command, env=in_a_batch_script).stdout == tandem(*command).stdout
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]:
        assert "this build has no MPI" in bare(*command, env={variable: 2}, status=1).stderr


def test_a_rank_has_all_processors_unless_it_is_bound_by_hand(tandem: Tandem, hybrid: Path) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two processors")
    for binding, is_free in [([], True), (["--bind-to", "hwthread"], False)]:
        with started(*alike(2, *binding, tandem.path, "run", hybrid, *ONE)) as job:
            assert any(b"on rank 1" in line for line in job.stderr)
            for pid in ranks.pids_of(job.pid):
                assert (os.sched_getaffinity(pid) >= os.sched_getaffinity(0)) == is_free
            job.communicate(timeout=120)
        assert job.returncode == 0
