"""The page at /, in Chromium."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, BrowserContext, Locator, Page, expect, sync_playwright

from conftest import unavailable
from harness import reciter
from harness.server import PATIENCE, Server, eventually

Serve = Callable[..., Server]
ROOT = Path(__file__).resolve().parents[2]
HELLO = "Hello, world! How are you?"

# How many pixels of each chart have that colour.
PAINTED = """(colour) => [...document.querySelectorAll("canvas")].map((canvas) => {
  const pen = canvas.getContext("2d");
  const wanted = parseInt(colour.slice(1) + "ff", 16);
  const pixels = new DataView(pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  let count = 0;
  for (let at = 0; at < pixels.byteLength; at += 4) count += pixels.getUint32(at) === wanted;
  return count;
})"""

# In place of the model: a test writes each reply with send(), and finds the requests in `asked`.
PUPPET = """
  const realFetch = fetch;
  window.asked = [];
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    asked.push(JSON.parse(options.body));
    return new Response(new ReadableStream({start(stream) {
      window.send = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
      options.signal.onabort = () => stream.error(options.signal.reason);
    }}));
  };
"""

SAVED = """() => new Promise((resolve) => {
  const open = indexedDB.open("tandem");
  open.onsuccess = () => {
    const all = open.result.transaction("records").objectStore("records").getAll();
    all.onsuccess = () => resolve(JSON.stringify(all.result));
  };
})"""

MARKDOWN = r"""# Title

Some *stress*, ~~no~~, `a<b`, &copy; and [a link](https://example.invalid/a?b=1&c=2) in main.py.

3. three
4. four
   - [x] nested

> quoted

| Left | Right |
|:--|--:|
| a<br>b | $x^2$ |

It costs $5 or $6 in $HOME/$USER, and \(a_1 * b_1 * c\).
$$
\vec{v} = \frac{1}{2}
- y
$$

```python
def f():
	return "<b>$x$</b>"  # tab
```

$\nonsense{1}$ and $\def\a{\a\a}\a$ $\begin{alignedat}{100}a\end{alignedat}$
"""

HOSTILE = r"""<script>document.title = "hacked"</script>

<img src="@URL@/img" onerror="document.title = 'hacked'"> <style>* {color: red}</style>
<iframe src="/health"></iframe> <a href="javascript:alert(1)">raw</a>

![secret](@URL@/health?leak) [js](javascript:alert(1)) [JS](&#106;avascript:alert(1))
[data](data:text/html,x) ![inline](data:image/png;base64,AAAA) [here](/metrics) [there](//example.invalid)

$\href{javascript:alert(1)}{x}$ $\includegraphics{@URL@/health?leak}$ $\htmlId{send}{x}$

```"><img/src=x>
x
```

```constructor
x
```
"""


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        unavailable("no Chromium; install it")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=PATIENCE * 1000)


@contextlib.contextmanager
def watched(context: BrowserContext) -> Iterator[Page]:
    """A tab. It checks that no script fails, and that nothing is asked for but the page and its API."""
    faults: list[str] = []
    allowed = re.compile(r"http://127\.0\.0\.1:\d+/(page/[\w/.-]+|v1/models|v1/chat/completions)?")
    with context.new_page() as tab:
        tab.set_default_timeout(PATIENCE * 1000)
        tab.on("pageerror", lambda error: faults.append(str(error)))
        tab.on("console", lambda line: faults.append(line.text) if "Security Policy" in line.text else None)
        tab.on("request", lambda r: None if allowed.fullmatch(r.url) else faults.append(r.url))
        tab.on("dialog", lambda dialog: dialog.accept("Renamed"))
        yield tab
    assert faults == []


@pytest.fixture(scope="module")
def window(browser: Browser) -> BrowserContext:
    """The tests share it, since a window takes longer to open than most of them to run."""
    context = browser.new_context()
    context.new_page()
    return context


@pytest.fixture
def page(window: BrowserContext, server: Server) -> Iterator[Page]:
    with watched(window) as tab:
        clear = {"origin": server.url, "storageTypes": "all"}
        window.new_cdp_session(tab).send("Storage.clearDataForOrigin", clear)
        yield tab


@pytest.fixture
def puppet(page: Page, server: Server) -> Page:
    page.add_init_script(PUPPET)
    page.goto(server.url)
    return page


@pytest.fixture
def other(window: BrowserContext) -> Iterator[Page]:
    with watched(window) as tab:
        tab.add_init_script(PUPPET)
        yield tab


@pytest.fixture
def phone(browser: Browser, server: Server) -> Iterator[Page]:
    context = browser.new_context(viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True)
    with context, watched(context) as tab:
        tab.add_init_script(PUPPET)
        tab.goto(server.url)
        yield tab


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def entry(page: Page) -> Locator:
    return page.get_by_label("Message", exact=True)


def say(page: Page, text: str) -> None:
    expect(page.locator("#status")).to_have_text("Ready")
    expect(page.locator("#send")).to_be_visible()
    entry(page).fill(text)
    page.keyboard.press("Enter")


def stream(page: Page, content: str = "", thinking: str = "", **fields: object) -> None:
    chunk = {"choices": [{"delta": {"content": content, "reasoning_content": thinking}}], **fields}
    page.evaluate("(data) => send(data)", json.dumps(chunk))


def finish(page: Page, content: str = "") -> None:
    stream(page, content)
    page.evaluate("send('[DONE]')")
    expect(page.locator("#send")).to_be_visible()


def asked(page: Page) -> Any:
    return page.evaluate("asked.at(-1)")


def history(page: Page) -> list[str]:
    return [message["content"] for message in asked(page)["messages"]]


def shows(page: Page, *texts: str) -> None:
    expect(page.locator("article > .text")).to_have_text(list(texts))


def add_to_requests(page: Page, fields: dict[str, object]) -> None:
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=(route.request.post_data_json or {}) | fields),
    )


def test_a_replys_note_counts_its_drafts(page: Page, serve: Serve) -> None:
    with serve("--draft-tokens", 4) as server:
        page.goto(server.url)
        say(page, "Hi")
        expect(page.locator(".note")).to_contain_text("7 tokens")
        expect(page.locator(".note")).not_to_contain_text("drafts")
        add_to_requests(page, {"ignore_eos": True, "max_tokens": 40, "temperature": 0})
        say(page, "Again")
        expect(page.locator(".note").last).to_contain_text("40 tokens")
        accepted, drafted = (int(server.metric(f"{kind}_tokens_total")) for kind in ["accepted", "drafted"])
        assert accepted > 0
        expect(page.locator(".note").last).to_contain_text(f"{accepted} of {drafted} drafts accepted")


def test_a_chat_with_a_chart_for_each_die(page: Page, server: Server) -> None:
    page.goto(server.url)
    expect(page.locator("canvas")).to_have_count(2)
    say(page, "Hi")
    expect(page.locator(".assistant > .text")).to_have_text(HELLO)
    expect(page.locator(".note")).to_contain_text("7 tokens")
    with page.expect_request("**/completions") as second:
        say(page, "Again")
    assert [m["content"] for m in (second.value.post_data_json or {})["messages"]] == ["Hi", HELLO, "Again"]
    expect(page.locator(".note").last).to_contain_text("7 tokens")
    expect(page.locator("figcaption").last).to_contain_text("% wait")
    page.locator("canvas").first.hover(position={"x": 55, "y": 30})
    expect(page.locator("#readout")).to_contain_text("Token 2 took")

    button(page, "New chat").click()
    expect(page.locator("#log")).to_be_empty()
    button(page, "Settings").click()
    for name, value in [("Most tokens", 3), ("Top-p", 0.5), ("Top-k", 5), ("Presence penalty", 0)]:
        page.get_by_label(name).fill(str(value))
    button(page, "Done").click()
    say(page, "Short")
    expect(page.locator(".note")).to_contain_text("cut off: it reached the most tokens")
    shows(page, "Short", "Hello, world")
    with page.expect_request("**/completions") as resumed:
        button(page, "Continue").click()
    assert (resumed.value.post_data_json or {})["messages"][-1]["content"] == "Hello, world"
    expect(page.locator(".versions").last).to_contain_text("2/2")
    assert server.ask("/page/none.js").status == 404


def test_the_chart_is_to_scale_and_in_the_reports_colours(puppet: Page) -> None:
    dies = [{"compute_ms": ms, "transfer_ms": 1, "wait_ms": 9 - ms} for ms in [8, 2]]
    say(puppet, "Hi")
    stream(puppet, "a", token_timings=[{"ms": 10, "dies": dies}] * 20)
    expect(puppet.locator("#rate")).to_have_text("100.0")
    expect(puppet.locator("figcaption").last).to_contain_text("20% compute · 10% transfer · 70% wait")
    report = (ROOT / "tools/measure/report/page.css").read_text()
    light, dark = re.findall(r"--c0: (#\w+); --c1: (#\w+); --c2: (#\w+);", report)

    def check(colours: list[str]) -> None:
        eventually(lambda: all(puppet.evaluate(PAINTED, colours[0])))
        for colour, ratio in zip(colours, [8 / 2, 1, 1 / 7], strict=True):
            first, second = puppet.evaluate(PAINTED, colour)
            assert first / second == pytest.approx(ratio, rel=0.35 if ratio < 1 else 0.15)

    check(light)
    puppet.emulate_media(color_scheme="dark")
    check(dark)
    button(puppet, "Settings").click()
    puppet.get_by_label("Theme").select_option("Light")
    check(light)


def test_markdown_code_and_maths(puppet: Page) -> None:
    say(puppet, "Hi")
    stream(puppet, thinking="Let me **see**")
    expect(puppet.locator(".thinking summary")).to_contain_text("Thinking…")
    stream(puppet, MARKDOWN[:20])
    heading = puppet.locator("#log h1").element_handle()
    for at in range(20, len(MARKDOWN), 40):
        stream(puppet, MARKDOWN[at : at + 40])
    finish(puppet)
    assert heading.evaluate("(kept) => kept.isConnected"), "a selection in it would be lost"

    reply = puppet.locator(".assistant > .text")
    for selector, texts in {
        "h1": ["Title"],
        "em": ["stress"],
        "s": ["no"],
        "a[href='https://example.invalid/a?b=1&c=2'][rel~=noreferrer]": ["a link"],
        "a": ["a link"],
        "ol[start='3'] li li:has(:checked)": ["nested"],
        "blockquote": ["quoted"],
        "th[style*=right]": ["Right"],
        "td:has(br)": ["ab"],
        ".t-keyword": ["def", "return"],
        "annotation": ["x^2", "a_1 * b_1 * c", r"\vec{v} = \frac{1}{2} - y"],
        ".maths code": [r"\nonsense{1}", r"\def\a{\a\a}\a", r"\begin{alignedat}{100}a\end{alignedat}"],
    }.items():
        assert [" ".join(text.split()) for text in reply.locator(selector).all_text_contents()] == texts
    expect(reply).to_contain_text("a<b, © and")
    expect(reply).to_contain_text("It costs $5 or $6 in $HOME/$USER, and")
    assert puppet.evaluate("document.fonts.load('italic 1em KaTeX_Math').then((fonts) => fonts.length)") == 1

    expect(puppet.locator(".thought")).to_be_hidden()
    puppet.locator(".thinking summary").click()
    expect(puppet.locator(".thought strong")).to_have_text("see")
    for name, text in [("Copy code", 'def f():\n\treturn "<b>$x$</b>"  # tab'), ("Copy reply", MARKDOWN)]:
        button(puppet, name).click()
        entry(puppet).clear()
        entry(puppet).press("Control+v")
        expect(entry(puppet)).to_have_value(text)


def test_text_stays_text(page: Page, server: Server) -> None:
    add_to_requests(page, {"logit_bias": reciter.bias("markup")})
    page.goto(server.url)
    say(page, "<i id=injected>mine</i>")
    expect(page.locator(".assistant pre")).to_have_text("<script>alert(1)</script>")
    expect(page.locator(".assistant > .text")).to_contain_text("<img id=injected src=x")
    page.locator(".thinking summary").click()
    expect(page.locator(".thought")).to_have_text("<b id=injected>hm</b>")
    expect(page.locator(".user .text")).to_have_text("<i id=injected>mine</i>")
    assert (page.locator("#injected").count(), page.title()) == (0, "<i id=injected>mine</i> · tandem")


def test_a_reply_runs_and_loads_nothing(puppet: Page, server: Server) -> None:
    say(puppet, "Hi")
    finish(puppet, HOSTILE.replace("@URL@", server.url))
    reply = puppet.locator(".assistant > .text")
    expect(reply).to_contain_text('<script>document.title = "hacked"</script>')
    assert reply.locator("script, img, style, iframe, [id], [src], [onerror]").count() == 0
    assert reply.locator("[href]").evaluate_all("(all) => all.map((link) => link.href)") == [
        f"{server.url}/img",  # Bare addresses are links, which only a click follows.
        f"{server.url}/health?leak",
    ]
    assert puppet.title() == "Hi · tandem"
    policy = server.ask("/").headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "require-trusted-types-for 'script'"} <= set(policy)


def test_editing_and_regenerating_keep_each_version(puppet: Page) -> None:
    for question, reply in [("one", "1"), ("two", "2")]:
        say(puppet, question)
        finish(puppet, reply)
    button(puppet, "Regenerate").last.click()
    finish(puppet, "2b")
    assert history(puppet) == ["one", "1", "two"]
    entry(puppet).fill("a draft")
    button(puppet, "Edit").first.click()
    entry(puppet).press_sequentially(" more")
    puppet.reload()
    expect(entry(puppet)).to_have_value("one more")
    entry(puppet).press("Enter")
    finish(puppet, "1b")
    assert history(puppet) == ["one more"]
    shows(puppet, "one more", "1b")
    expect(entry(puppet)).to_have_value("a draft")
    button(puppet, "Previous version").click()
    shows(puppet, "one", "1", "two", "2b")
    button(puppet, "Previous version").last.click()
    puppet.reload()
    shows(puppet, "one", "1", "two", "2")

    button(puppet, "Regenerate").last.click()
    stream(puppet, error={"message": "the queue is full"})
    expect(puppet.get_by_role("alert")).to_contain_text("the queue is full")
    shows(puppet, "one", "1", "two", "2")


def test_attachments(puppet: Page) -> None:
    text = "naïve\n```\nend\n"
    files = {
        "plain.txt": text.encode(),
        "windows.txt": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.txt": text.encode("utf-16"),
        "unwanted.txt": b"x",
        "latin.txt": text.encode("latin-1"),
        "photo.png": b"\x89PNG\r\n\x1a\n\0\0",
        "huge.log": b"x" * (2**21 + 1),
    }
    expect(entry(puppet)).to_be_enabled()
    puppet.locator("#picker").set_input_files(
        [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    )
    for fault in ["latin.txt is not text in UTF-8", "photo.png is not text", "huge.log is larger than 2 MiB"]:
        expect(puppet.get_by_role("alert")).to_contain_text(fault)
    puppet.reload()
    button(puppet, "Remove unwanted.txt").click()
    say(puppet, "Compare")
    assert history(puppet) == [
        "".join(f"File: {name}\n````\n{text}````\n\n" for name in list(files)[:3]) + "Compare"
    ]
    puppet.locator(".file summary").last.click()
    expect(puppet.locator(".file pre")).to_have_text(text)


def test_nothing_is_lost_on_reload(puppet: Page) -> None:
    button(puppet, "Settings").click()
    puppet.get_by_label("System message").fill("Be brief")
    puppet.get_by_label("Temperature").fill("3")
    puppet.keyboard.press("Escape")
    say(puppet, "Hi")
    expect(puppet.get_by_label("Temperature")).to_be_focused()
    puppet.get_by_label("Temperature").fill("0")
    puppet.keyboard.press("Enter")
    say(puppet, "Hi")
    entry(puppet).fill("next")
    stream(puppet, "Saved")
    eventually(lambda: "Saved" in puppet.evaluate(SAVED))
    # IndexedDB takes no more, as when the page closes before it has written.
    puppet.evaluate("void (IDBDatabase.prototype.transaction = () => ({objectStore: () => ({put() {}})}))")
    stream(puppet, " and not yet")
    shows(puppet, "Hi", "Saved and not yet")
    puppet.reload()
    shows(puppet, "Hi", "Saved and not yet")
    expect(puppet.locator(".note")).to_have_text("Interrupted")
    expect(entry(puppet)).to_have_value("next")
    button(puppet, "Continue").click()
    finish(puppet, " saved")
    assert (history(puppet), asked(puppet)["temperature"]) == (["Be brief", "Hi", "Saved and not yet"], 0)
    shows(puppet, "Hi", "Saved and not yet saved")


def test_two_tabs_write_to_one_chat(puppet: Page, other: Page) -> None:
    say(puppet, "Hi")
    stream(puppet, "Hel")
    other.goto(puppet.url)
    expect(other.locator(".user")).to_be_visible()
    stream(puppet, "lo")
    shows(other, "Hi", "Hello")
    expect(other.locator(".note")).to_have_text("Writing in another tab…")
    say(other, "Meanwhile")
    entry(puppet).fill("left")
    entry(other).fill("right")
    finish(puppet, " there")
    finish(other, "Yes")
    for tab, draft in [(puppet, "left"), (other, "right")]:
        tab.reload()
        shows(tab, "Hi", "Hello there", "Meanwhile", "Yes")
        expect(entry(tab)).to_have_value(draft)

    say(other, "Doomed")
    stream(other, "half")
    entry(other).fill("typed")
    button(puppet, "Delete").click()
    expect(other.locator("#log")).to_be_empty()
    expect(entry(other)).to_have_value("typed")
    eventually(lambda: other.evaluate(SAVED) == "[]")


def test_full_storage_is_told_and_loses_nothing(puppet: Page, server: Server) -> None:
    expect(entry(puppet)).to_be_enabled()
    devtools = puppet.context.new_cdp_session(puppet)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    say(puppet, "Hi")
    finish(puppet, "Precious")
    expect(puppet.get_by_role("alert")).to_contain_text("storage is full")
    puppet.reload()
    shows(puppet, "Hi", "Precious")
    expect(puppet.get_by_role("alert")).to_contain_text("storage is full")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    say(puppet, "More")
    expect(puppet.get_by_role("alert")).to_have_count(0)
    assert "Precious" in puppet.evaluate(SAVED)


def test_several_chats_by_keyboard_and_as_files(puppet: Page, tmp_path: Path) -> None:
    titles = puppet.locator("#chats a")
    say(puppet, "First")
    finish(puppet, "About owls")
    puppet.keyboard.press("Control+Shift+O")
    say(puppet, "Second")
    stream(puppet, "Still")
    titles.last.press("Enter")
    finish(puppet, " going")
    shows(puppet, "First", "About owls")
    puppet.keyboard.press("ArrowUp")
    expect(entry(puppet)).to_have_value("First")
    puppet.keyboard.press("Escape")
    expect(entry(puppet)).to_have_value("")
    button(puppet, "Rename").press("Enter")
    expect(titles).to_have_text(["Second", "Renamed"])
    puppet.keyboard.press("Control+k")
    puppet.keyboard.type("OWLS")
    expect(titles).to_have_text(["Renamed"])
    puppet.get_by_label("Search chats").clear()

    for name in ["Download", "Export all"]:
        with puppet.expect_download() as download:
            button(puppet, name).click()
        download.value.save_as(tmp_path / name)
    assert (tmp_path / "Download").read_text() == "# Renamed\n\n## You\n\nFirst\n\n## Model\n\nAbout owls\n"
    button(puppet, "Delete").click()
    expect(titles).to_have_text(["Second"])
    puppet.locator("#backup").set_input_files(tmp_path / "Download")
    expect(puppet.get_by_role("alert")).to_contain_text("no chat was changed")
    puppet.locator("#backup").set_input_files(tmp_path / "Export all")
    expect(titles).to_have_text(["Second", "Renamed"])
    titles.first.click()
    shows(puppet, "Second", "Still going")


def test_on_a_phone_an_error_is_in_view(phone: Page) -> None:
    say(phone, "Hi")
    expect(entry(phone)).to_have_value("Hi\n")
    button(phone, "Send").tap()
    stream(phone, MARKDOWN + "x" * 300 + "\n\n" + "|a" * 40 + "|\n" + "|-" * 40 + "|\n\n" + "line\n\n" * 40)
    expect(phone.locator(".text p").last).to_be_in_viewport()
    assert phone.evaluate("[document.documentElement, scroller].map((box) => box.scrollWidth)") == [360, 360]
    phone.evaluate("scroller.scrollTop = 0")
    stream(phone, "more")
    stream(phone, error={"message": "die 1 has failed"})
    expect(phone.get_by_role("alert")).to_contain_text("die 1 has failed")
    expect(phone.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(phone.locator("#log h1")).to_be_in_viewport()
    button(phone, "Latency chart").tap()
    expect(phone.locator("canvas").first).to_be_in_viewport()
    button(phone, "Chats").tap()
    phone.locator("#chats a").tap()
    expect(phone.locator("#chats")).to_be_hidden()


def test_a_reply_shows_as_it_comes_and_can_be_stopped(page: Page, serve: Serve) -> None:
    add_to_requests(page, {"ignore_eos": True})
    with serve("--ctx", reciter.CONTEXT, "--parallel", 1) as server:
        page.goto(server.url)
        say(page, "Hi")
        expect(page.locator(".assistant > .text")).to_contain_text(HELLO)
        expect(page.locator("figcaption").first).to_contain_text("% compute")
        button(page, "Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped")
        server.await_metric('requests_ended_total{reason="cancelled"}', 1)
        button(page, "Regenerate").click()
        expect(page.locator("[aria-busy=true] .text")).to_contain_text(HELLO)
        page.reload()
        expect(page.locator(".assistant > .text")).to_contain_text(HELLO)
        expect(page.locator(".note")).to_have_text("Interrupted")


def test_it_waits_for_the_model_asks_for_the_key_and_shows_errors(
    page: Page, serve: Serve, tmp_path: Path
) -> None:
    template = tmp_path / "template"
    os.mkfifo(template)  # Loading waits for it.
    with serve("--api-key", "s3cret", "--ctx", 64, "--chat-template", template, ready=False) as server:
        page.goto(server.url)
        for key, shown in [("wrong", "That key was refused."), ("s3cret", "Loading")]:
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        template.write_text(reciter.TEMPLATE)
        for shown_before in [[], ["Hi", HELLO]]:
            say(page, "1\n" * 100)
            expect(page.get_by_role("alert")).to_contain_text("maximum context length is 64")
            expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
            expect(entry(page)).to_have_value("1\n" * 100)
            shows(page, *shown_before)
            say(page, "Hi")
            expect(page.locator(".assistant > .text").last).to_have_text(HELLO)
            expect(page.locator("#chats a")).to_have_text(["Hi"])
    expect(page.locator("#send")).to_be_visible()
    entry(page).fill("Anyone?")
    entry(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("the server does not answer")
    expect(page.locator("#status")).to_have_text("No answer")
