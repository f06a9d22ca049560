"""Batching, prefix reuse, metrics and reports, with models whose replies depend on the whole prompt."""

import json
import random
import re
import runpy
import sys
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from harness import reciter
from harness.program import Tandem, run
from harness.server import Server, eventually

TinyModel = Callable[..., Path]

SCRIPTS = Path(__file__).resolve().parents[2] / "tools" / "serve"
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
# As Qwen3.5's: the prompt opens the thinking, and later turns drop it.
THINKING = {
    "tokenizer.chat_template": reciter.TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
}


def words(seed: int, count: int) -> str:
    return " ".join(random.Random(seed).choices(["tan", "dem", "die", "link", "sum", "wait"], k=count))


def chat(server: Server, messages: list[Any]) -> tuple[dict[str, str], int, int]:
    """The reply, the prompt's length, and how much of that was reused."""
    answer = server.ask(CHAT, GREEDY | {"messages": messages}).json()
    usage = answer["usage"]
    return (
        answer["choices"][0]["message"],
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )


@pytest.mark.parametrize("scheme", ["tp", "stream", "layer", "single"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe"])
def test_replies_are_the_same_alone_in_a_batch_and_from_a_prefix(
    tandem: Tandem, tiny_model: TinyModel, dies: str, architecture: str, scheme: str
) -> None:
    flags = [tiny_model(architecture), "--dies", dies, "--scheme", scheme, "--math", "exact", "--ctx", 4096]
    chats = [[{"role": "user", "content": words(seed, 5 + 3 * seed)}] for seed in range(3)]
    with Server(tandem.path, *flags) as server:
        alone = [chat(server, messages) for messages in chats]
        again = chat(server, chats[-1])
    assert len({reply["content"] for reply, _, _ in alone}) == 3
    assert again[0] == alone[-1][0]
    assert again[2] > again[1] // 2

    with Server(tandem.path, *flags) as server, ThreadPoolExecutor(3) as pool:
        # This one decodes all the while, so the others cannot but be in a batch.
        with server.send("/v1/completions", {"prompt": "a", "ignore_eos": True}):
            server.await_metric("requests_running", 1)
            together = list(pool.map(lambda messages: chat(server, messages)[0], chats))
        assert server.metric("decode_rows_total") > server.metric("decode_steps_total")
    assert together == [reply for reply, _, _ in alone]


def test_the_second_turn_with_a_hybrid_reuses_the_first(
    tandem: Tandem, tiny_model: TinyModel, dies: str
) -> None:
    flags = [tiny_model("qwen35", metadata=THINKING), "--dies", dies, "--math", "exact", "--parallel", 1]
    messages = [{"role": "user", "content": words(0, 680)}]
    with Server(tandem.path, *flags) as server:
        first, size, _ = chat(server, messages)
        assert size >= 2000
        assert first["reasoning_content"]
        messages += [first | {"content": "Yes."}, {"role": "user", "content": "Why?"}]
        second, size, reused = chat(server, messages)
        assert reused >= 0.9 * size
        assert (server.metric("cache_hits_total"), server.metric("cached_tokens_total")) == (1, reused)
    with Server(tandem.path, *flags) as server:
        assert chat(server, messages) == (second, size, 0)


def test_too_little_room_for_a_snapshot_is_logged(tandem: Tandem, tiny_model: TinyModel) -> None:
    # Each of its two recurrent layers has 0.5 MiB of state, and a little more for the convolution.
    for mib, warns in [(1, True), (2, False)]:
        with Server(tandem.path, tiny_model("qwen35"), "--dies", "cpu:2", "--snapshot-mib", mib) as server:
            assert bool(re.search("--snapshot-mib holds no.* raise it to 2 ", server.log())) == warns


def test_metrics_timings_and_reports_agree(
    tandem: Tandem, tiny_model: TinyModel, dies: str, tmp_path: Path
) -> None:
    folder = tmp_path / "new" / "reports"
    with Server(
        tandem.path, tiny_model("qwen3"), "--dies", dies, "--scheme", "tp", "--report-dir", folder
    ) as server:
        # A prompt of one token, so that every decode step gives a token of the reply.
        answer = server.ask("/v1/completions", GREEDY | {"prompt": [5], "token_timings": True}).json()
        times = answer["token_timings"]
        assert [len(token["dies"]) for token in times] == [2] * 12
        assert server.metric("time_to_first_token_seconds_count") == 1
        assert server.metric('inter_token_latency_seconds_bucket{le="+Inf"}') == 11
        assert server.metric("inter_token_latency_seconds_sum") == pytest.approx(
            sum(t["ms"] for t in times[1:]) / 1000
        )
        for die in range(2):
            waited = sum(token["dies"][die]["wait_ms"] for token in times) / 1000
            assert server.metric(f'die_wait_seconds_total{{die="{die}"}}') == pytest.approx(waited)
            assert server.metric(f'die_compute_seconds_total{{die="{die}"}}') > 0
        [file] = eventually(lambda: list(folder.glob("*.json")))
        server.ask("/v1/completions", GREEDY | {"prompt": "my diary"})
    report = json.loads(file.read_text())
    assert (report["format"], report["prompt_tokens"]) == ("tandem.run", answer["usage"]["prompt_tokens"])
    assert [token["ms"] for token in report["tokens"]] == pytest.approx(
        [token["ms"] for token in times], abs=0.001
    )
    assert ["diary" in saved.read_text() for saved in folder.iterdir()] == [False, False]
    assert folder.stat().st_mode & 0o777 == 0o700
    assert tandem("report", file, "--csv", "-").stdout.count("\n") >= 13


def test_a_lost_report_does_not_stop_serving(serve: Callable[..., Server], tmp_path: Path) -> None:
    with serve("--report-dir", tmp_path / "reports", "--no-record", "--alias", "<mine>") as server:
        (tmp_path / "reports").rmdir()
        for _ in range(2):
            assert server.ask("/v1/completions", {"prompt": "a"}).json()["model"] == "<mine>"
            server.await_log("a report is lost")
        assert b"die_wait" not in server.ask("/metrics").body


def test_the_load_script_prints_a_rate_for_each_count(server: Server) -> None:
    before = server.metric("generated_tokens_total")
    lines = run(
        sys.executable, SCRIPTS / "load.py", "--url", server.url, "--tokens", 20, "--rounds", 1
    ).stdout
    assert [line.split()[0] for line in lines.splitlines()[2:]] == ["1", "8"]
    assert server.metric("generated_tokens_total") - before == 2 * 9 * 20


def test_the_load_script_can_ask_for_a_constraint(server: Server) -> None:
    load = runpy.run_path(str(SCRIPTS / "load.py"))
    assert load["stream"](server.url, [5], 20, {"json_schema": load["PEOPLE"]}).tokens == 20
    with pytest.raises(urllib.error.HTTPError, match="400"):
        load["stream"](server.url, [5], 20, {"json_schema": {"type": "no such"}})


@pytest.mark.parametrize("requests", [60, pytest.param(2000, marks=pytest.mark.full)])
def test_soak(tandem: Tandem, tiny_model: TinyModel, dies: str, requests: int) -> None:
    model = tiny_model("qwen35", ffn=256, key_heads=2, value_heads=2, state_size=64)
    limits = ["--queue", 3, "--ctx", 1024, "--snapshot-mib", 1]
    with Server(tandem.path, model, "--dies", dies, "--math", "exact", *limits) as server:
        flags = ["--url", server.url, "--requests", requests, "--pid", server.process.pid]
        printed = run(sys.executable, SCRIPTS / "soak.py", *flags, timeout=1800).stdout
        resident = [float(mib) for mib in re.findall(r"([\d.]+) MiB resident", printed)]
        assert len(resident) == 10
        if requests > 1000:  # The caches are full halfway, and a leak of 1.3 KiB a request would show.
            assert resident[-1] < resident[4] + 1.25, printed
        assert printed.endswith("; 0 still open\n")
        assert server.metric('requests_ended_total{reason="cancelled"}') > 0
        assert server.metric('requests_ended_total{reason="failed"}') == 0


def test_a_trained_model_answers(tandem: Tandem, smollm2: Path, dies: str) -> None:
    question: Any = [{"role": "user", "content": "What is the capital of France?"}]
    with Server(tandem.path, smollm2, "--dies", dies, "--ctx", 256) as server, server.openai() as client:
        answer = client.chat.completions.create(model="m", messages=question, temperature=0, max_tokens=12)
        assert "Paris" in (answer.choices[0].message.content or "")
