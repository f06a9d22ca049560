"""Saved reports and their views, as a user meets them: `run --report`, `ab` and `report`."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest

from conftest import unavailable
from harness.program import kernel_flags

HOSTILE = "=1+1 <b id=x>\"'&\x1b[31m"
SAVED = sorted((Path(__file__).parent / "saved_reports").glob("*.json"))


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode(), newline="")))


@pytest.fixture(scope="module")
def reports(tandem, tiny_model, tmp_path_factory):
    """A folder with a report of each format, of a model whose name and reply are hostile."""
    folder = tmp_path_factory.mktemp("reports")
    model = f"{HOSTILE}.gguf"
    shutil.copy(tiny_model("qwen3moe"), folder / model)
    for command in [
        ("run", "-p", "Hi", "-n", 20, "--ignore-eos", "--report", "run.json"),
        ("ab", "-n", 4, "--rounds", 4, "--json", "ab.json"),
        ("bench", "--pp", 8, "--tg", 4, "--reps", 2, "--ops", "--json", "bench.json"),
        ("plan", "--json", "plan.json"),
    ]:
        tandem(command[0], model, *command[1:], "--dies", "cpu:2", "--threads", 2, cwd=folder)
    run = json.loads((folder / "run.json").read_text())
    run["tokens"][1]["text"] = "</script><script>document.title = 'taken'</script>"
    run["tokens"][2]["text"] = '=HYPERLINK("x"),\r\n'
    (folder / "run.json").write_text(json.dumps(run))
    probe = json.loads((Path(__file__).parent / "saved_reports" / "probe-1.json").read_text())
    probe["model"]["source"] = probe["barriers"][0]["label"] = probe["dies"][0]["name"] = model
    (folder / "probe.json").write_text(json.dumps(probe))
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, timeout=300_000)


@pytest.mark.parametrize("scheme", ["tp", "stream", "layer", "single"])
def test_a_run_accounts_for_each_token(tandem, tiny_model, dies, scheme):
    flags = ["-p", "Hello there", "-n", 12, "--ignore-eos", "--dies", dies, "--scheme", scheme, "--chunk", 8]
    report = json.loads(tandem("run", tiny_model("qwen35moe"), *flags, "--report", "-").stdout)
    tokens = report["tokens"]
    assert (report["format"], report["config"]["scheme"], len(tokens)) == ("tandem.run", scheme, 12)
    assert tokens[0]["ms"] == report["ttft_ms"]
    later = [token["ms"] for token in tokens[1:]]
    assert report["summary"]["max_ms"] == max(later)
    assert report["summary"]["tokens_per_s"] == pytest.approx(1000 * len(later) / sum(later))
    for token in tokens:
        assert len(token["dies"]) == len(report["dies"])
        for die in token["dies"]:
            assert 0 < die["compute_ms"] + die["transfer_ms"] + die["wait_ms"] <= token["ms"]


def test_a_run_saves_the_form_that_the_name_asks_for(tandem, tiny_model, tmp_path):
    command = ["run", tiny_model("qwen3"), "-p", "Hi", "-n", 5, "--ignore-eos", "--dies", "cpu:2"]
    for name in ["r.html", "R.HTM", "r.csv", "r.html.out"]:
        tandem(*command, "--report", tmp_path / name)
    for name in ["r.html", "R.HTM"]:
        page = (tmp_path / name).read_text()
        assert page.lower().startswith("<!doctype html>")
        assert "5 tokens after a prompt" in page
    assert [row["token"] for row in rows_of(tmp_path / "r.csv")] == list("01234")
    assert len(json.loads((tmp_path / "r.html.out").read_text())["tokens"]) == 5


def test_recording_leaves_the_reply_alone_and_a_chat_saves_its_last(tandem, tiny_model, tmp_path):
    chat = ["run", tiny_model("qwen3"), "-n", 6, "--ignore-eos", "--temp", 0, "--dies", "cpu:2"]
    recorded = tandem(*chat, "--report", tmp_path / "r.json", input="One\nTwo\n")
    assert recorded.stdout == tandem(*chat, input="One\nTwo\n").stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["reused_tokens"] > 0
    assert len(report["tokens"]) == 6


@pytest.mark.parametrize("name", ["run", "ab", "bench", "plan", "probe"])
def test_pages_load_offline_without_errors_in_both_themes(tandem, reports, browser, name):
    tandem("report", f"{name}.json", "--html", f"{name}.html", cwd=reports)
    page = browser.new_page(viewport={"width": 380, "height": 800})
    page.set_default_timeout(300_000)
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((reports / f"{name}.html").as_uri())
    backgrounds = set()
    for theme in ["light", "dark"]:
        page.emulate_media(color_scheme=theme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (complaints, len(requests), len(backgrounds)) == ([], 1, 2)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert page.locator("script, #x").count() == 0
    text = page.inner_text("body")
    assert HOSTILE.replace("\x1b", "\\u001b") in text
    assert ("Partitions:" if name == "probe" else "CPU dies:") in text
    if name == "run":
        assert "</script><script>" in text
        for chart in ["polyline", ".bins span", ".part", ".lanes rect"]:
            assert max(shape.bounding_box()["width"] for shape in page.locator(chart).all()[:50]) > 0


def test_csv_has_a_row_for_each_token_and_no_formula(tandem, reports):
    tandem("report", "run.json", "--csv", "run.csv", cwd=reports)
    rows = rows_of(reports / "run.csv")
    tokens = json.loads((reports / "run.json").read_text())["tokens"]
    assert [(int(row["id"]), float(row["ms"]), float(row["die1_wait_ms"])) for row in rows] == [
        (token["id"], token["ms"], token["dies"][1]["wait_ms"]) for token in tokens
    ]
    assert rows[2]["text"] == "'" + tokens[2]["text"]
    assert rows[0]["warning"].startswith("CPU dies:")


@pytest.mark.parametrize("burst", [False, True])
def test_a_trace_has_a_track_of_nested_slices_for_each_die(tandem, reports, tmp_path, burst):
    report = json.loads((reports / "run.json").read_text())
    if burst:  # As if a step with a timeline had also given the next token.
        index = report["timelines"][0]["token"]
        first, second = report["tokens"][index : index + 2]
        second["step"] = first["step"]
        first["ms"], second["ms"] = first["ms"] / 4, second["ms"] + first["ms"] * 3 / 4
        del report["timelines"][1:]
    (tmp_path / "run.json").write_text(json.dumps(report))
    events = json.loads(tandem("report", tmp_path / "run.json", "--trace", "-").stdout)["traceEvents"]
    tracks = [event["tid"] for event in events if event["name"] == "thread_name"]
    assert len(tracks) == 2
    for track in tracks:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        bounds = [re.findall(r"\d+", event["name"]) for event in slices if event["cat"] == "token"]
        assert [token for ends in bounds for token in range(int(ends[0]), int(ends[-1]) + 1)] == [*range(20)]
        assert any(event["name"].endswith("layer 1") for event in slices)
        ends = []
        for event in slices:
            start = round(event["ts"] * 1000)
            ends = [end for end in ends if end > start] + [start + round(event["dur"] * 1000)]
            assert ends == sorted(ends, reverse=True)
            assert len(ends) == (1 if event["cat"] == "token" else 2)
    assert "no timeline" in tandem("report", "plan.json", "--trace", "t.json", cwd=reports, status=1).stderr
    assert not (reports / "t.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_report_opens_however_it_was_saved(tandem, reports, tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(
        (reports / "ab.json").read_text().replace("\n", "\r\n").encode(encoding)
    )
    shown = tandem("report", tmp_path / "r.json").stdout
    assert shown == tandem("report", reports / "ab.json").stdout
    assert "\x1b" not in shown


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_reports_of_earlier_releases_open(tandem, path, tmp_path):
    report = json.loads(path.read_text())
    assert report["hardware"]["summary"] in " ".join(tandem("report", path).stdout.split())
    tandem("report", path, "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv")
    rows = rows_of(tmp_path / "r.csv")
    kind = path.stem.split("-")[0]
    if kind == "probe":
        rows = [row for row in rows if row["figure"] == "single_us"]
    main_list = {
        "run": "tokens",
        "ab": "arms",
        "bench": "results",
        "plan": "dies",
        "probe": "barriers",
        "doctor": "checks",
    }[kind]
    assert len(rows) == len(report[main_list])


def test_a_long_report_gives_a_small_page_that_keeps_its_spike(tandem, reports, tmp_path):
    report = json.loads((reports / "run.json").read_text())
    report["tokens"] = [{**report["tokens"][3], "ms": 1.0}] * 100_000
    report["tokens"][54_321] = {**report["tokens"][3], "ms": 95.0}
    (tmp_path / "r.json").write_text(json.dumps(report))
    page = tandem("report", tmp_path / "r.json", "--html", "-").stdout
    assert len(page) < 300_000
    assert " 54.32,5.00 " in page  # In percent of the plot, whose axes end at 100,000 tokens and 100 ms.


def test_outputs_are_checked_before_the_work(tandem, reports, tmp_path):
    missing = tmp_path / "missing" / "r.json"
    for command in [("run", "-p", "Hi", "--report"), ("ab", "--json"), ("ab", "--html")]:
        assert str(missing) in tandem(command[0], "no.gguf", *command[1:], missing, status=1).stderr
    assert (
        "two outputs"
        in tandem("ab", "no.gguf", "--json", "a", "--html", "./a", cwd=tmp_path, status=2).stderr
    )
    assert "replace" in tandem("report", "run.json", "--csv", "run.json", cwd=reports, status=2).stderr


def test_ab_compares_every_scheme_by_default(tandem, tiny_model, dies):
    result = tandem("ab", tiny_model("qwen35moe"), "--dies", dies, "-n", 4, "--rounds", 4, "--json", "-")
    report = json.loads(result.stdout)
    arms = report["arms"]
    assert [arm["config"]["scheme"] for arm in arms[:4]] == ["tp", "stream", "layer", "single"]
    assert [arm["name"] for arm in arms[4:]] == ["stream-all"] * (arms[1]["remote_share"] < 0.25)
    count = len(arms)
    rounds = [sorted(report["order"][at : at + count]) for at in range(0, 4 * count, count)]
    assert rounds == [list(range(count))] * 4
    assert (arms[0]["verdict"], arms[0]["ratio"]) == ("baseline", 1)
    for arm in arms[1:]:
        low, high = arm["ratio_ci95"]
        assert low <= arm["ratio"] <= high
        assert (arm["verdict"] == "no_difference") == (low <= 1 <= high)
        assert arm["outputs_agree"]
    (best,) = [arm for arm in arms if arm["name"] == report["recommended"]]
    flags = ["--dies", dies, "--scheme", best["config"]["scheme"]]
    if best["name"] == "stream-all":
        flags += ["--stream-share", f"{best['config']['stream_share']:g}"]
    assert report["flags"].split() == flags + list(kernel_flags(flags))
    assert result.stderr.endswith(f"Use:\n  {report['flags']}\n")


def test_ab_streams_the_experts_too_where_auto_streams_little(tandem, tiny_model, tmp_path):
    # No product of so narrow a model repays a hand-off, however fast or slow the host.
    model = tiny_model("qwen3moe", width=32, head_size=8, ffn=32, layers=8)
    tandem("ab", model, "--dies", "cpu:2", "-n", 2, "--rounds", 2, "--json", tmp_path / "ab.json")
    arms = {arm["name"]: arm for arm in json.loads((tmp_path / "ab.json").read_text())["arms"]}
    added = arms["stream-all"]
    assert added["outputs_agree"]
    helped = {op["name"]: op.get("bytes", 0) for op in added["breakdown"]["dies"][1]["ops"]}
    assert min(helped["experts up"], helped["experts down"]) > 0
    total = sum(op.get("bytes", 0) for die in added["breakdown"]["dies"] for op in die["ops"])
    assert added["remote_share"] == pytest.approx(sum(helped.values()) / total)
    assert added["link_gb_per_s"] == arms["stream"]["link_gb_per_s"]


def test_every_view_of_ab_shows_what_crossed_the_link(tandem, tiny_model, tmp_path):
    flags = ["--dies", "cpu:2", "-n", 2, "--rounds", 2, "--arm", "tp", "--arm", "stream"]
    flags += ["--arm", "stream,stream-share=1", "--json", "ab.json"]
    shown = tandem("ab", tiny_model("qwen3"), *flags, cwd=tmp_path).stdout
    tp, auto, whole = json.loads((tmp_path / "ab.json").read_text())["arms"]
    assert (tp["name"], "remote_share" in tp, whole["remote_share"]) == ("tp", False, 1)
    assert 0 <= auto["remote_share"] < 1
    views = [tandem("report", "ab.json", view, "-", cwd=tmp_path).stdout for view in ["--html", "--trace"]]
    for view in [" ".join(shown.split()), *views]:
        assert "stream-share=1: 100.0% of the weights" in view
    assert whole["explanation"] in " ".join(shown.split())
    tandem("report", "ab.json", "--csv", "ab.csv", cwd=tmp_path)
    assert [row["remote_share"] for row in rows_of(tmp_path / "ab.csv")[::2]] == ["", "1"]


def test_ab_loads_one_arm_at_a_time_and_lists_what_cannot_run(tandem, tiny_model):
    model = tiny_model("qwen3")
    flags = ["--dies", "cpu:2", "--ctx", 128]
    plans = [tandem("plan", model, *flags, "--scheme", scheme, "--json", "-") for scheme in ["tp", "single"]]
    halved, whole = (max(die["total_bytes"] for die in json.loads(plan.stdout)["dies"]) for plan in plans)
    flags += ["--die-memory", f"{(halved + whole) // 2048}KiB", "-n", 3, "--rounds", 2]
    arms = [f"--arm={arm}" for arm in ["scheme=tp", "scheme=tp,comm=host", "scheme=single", "comm=nccl"]]
    report = json.loads(tandem("ab", model, *flags, *arms, "--json", "-").stdout)
    assert (report["one_at_a_time"], report["order"]) == (True, [0, 1, 1, 0])
    assert [arm["name"] for arm in report["skipped"]] == ["scheme=single", "comm=nccl"]
    assert "needs GPUs" in report["skipped"][1]["reason"]
    assert "no arm can run" in tandem("ab", model, *flags, *arms[2:], status=1).stderr


@pytest.mark.parametrize(
    "flags", [("--arm", "fast"), ("--arm", "speed=2"), ("--rounds", 1), ("--scheme", "tp")]
)
def test_ab_refuses_wrong_usage_before_it_opens_the_model(tandem, flags):
    assert flags[0] in tandem("ab", "no.gguf", *flags, status=2).stderr
