"""The page at /, in Chromium."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

from conftest import unavailable
from harness import reciter
from harness.server import PATIENCE, Server

Serve = Callable[..., Server]
HELLO = "Hello, world! How are you?"

# How many pixels of each chart have the colour of computing.
PAINTED = """() => [...document.querySelectorAll("canvas")].map((canvas) => {
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).getPropertyValue("--compute");
  const wanted = parseInt(pen.fillStyle.slice(1) + "ff", 16);
  const pixels = new DataView(pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  let count = 0;
  for (let at = 0; at < pixels.byteLength; at += 4) count += pixels.getUint32(at) === wanted;
  return count;
})"""


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        unavailable("no Chromium; install it")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """It also checks that no script fails, and that nothing is asked of another server."""
    faults: list[str] = []
    with browser.new_page() as opened:
        opened.set_default_timeout(PATIENCE * 1000)
        opened.on("pageerror", lambda error: faults.append(str(error)))
        opened.on(
            "console", lambda line: faults.append(line.text) if "Security Policy" in line.text else None
        )
        opened.on(
            "request", lambda r: None if r.url.startswith("http://127.0.0.1:") else faults.append(r.url)
        )
        yield opened
    assert faults == []


def say(page: Page, text: str) -> None:
    expect(page.locator("#status")).to_have_text("Ready")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def add_to_requests(page: Page, fields: dict[str, object]) -> None:
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=(route.request.post_data_json or {}) | fields),
    )


def test_a_chat_with_a_chart_for_each_die(page: Page, server: Server) -> None:
    page.goto(server.url)
    expect(page.locator("canvas")).to_have_count(2)
    say(page, "Hi")
    expect(page.locator(".assistant .text")).to_have_text(HELLO)
    expect(page.locator(".note")).to_contain_text("7 tokens")
    with page.expect_request("**/completions") as second:
        say(page, "Again")
    assert [m["content"] for m in (second.value.post_data_json or {})["messages"]] == ["Hi", HELLO, "Again"]
    expect(page.locator(".note").last).to_contain_text("7 tokens")
    expect(page.locator("figcaption").last).to_contain_text("% wait")
    page.locator("canvas").first.hover(position={"x": 55, "y": 30})
    expect(page.locator("#readout")).to_contain_text("Token 2 took")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#log")).to_be_empty()


def test_the_chart_is_to_scale(page: Page, server: Server) -> None:
    dies = [{"compute_ms": ms, "transfer_ms": 1, "wait_ms": 9 - ms} for ms in [8, 2]]
    chunk = {"choices": [{"delta": {"content": "a"}}], "token_timings": [{"ms": 10, "dies": dies}] * 20}
    page.route(
        "**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
    )
    page.goto(server.url)
    say(page, "Hi")
    expect(page.locator("#rate")).to_have_text("100.0")
    expect(page.locator("figcaption").last).to_contain_text("20% compute · 10% transfer · 70% wait")
    first, second = page.evaluate(PAINTED)
    assert first / second == pytest.approx(4, rel=0.1)


def test_text_stays_text(page: Page, server: Server) -> None:
    add_to_requests(page, {"logit_bias": reciter.bias("markup")})
    page.goto(server.url)
    say(page, "<i id=injected>mine</i>")
    expect(page.locator(".assistant pre")).to_have_text("<script>alert(1)</script>")
    expect(page.locator(".assistant .text")).to_contain_text("<img id=injected src=x")
    expect(page.locator(".thought")).to_have_text("<b id=injected>hm</b>")
    expect(page.locator(".user")).to_have_text("<i id=injected>mine</i>")
    assert (page.locator("#injected").count(), page.title()) == (0, "tandem")


def test_a_reply_shows_as_it_comes_and_can_be_stopped(page: Page, serve: Serve) -> None:
    add_to_requests(page, {"ignore_eos": True})
    with serve("--ctx", reciter.CONTEXT, "--parallel", 1) as server:
        page.goto(server.url)
        say(page, "Hi")
        expect(page.locator(".assistant .text")).to_contain_text(HELLO)
        expect(page.locator("figcaption").first).to_contain_text("% compute")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped")
        server.await_metric('requests_ended_total{reason="cancelled"}', 1)


def test_it_waits_for_the_model_asks_for_the_key_and_shows_errors(
    page: Page, serve: Serve, tmp_path: Path
) -> None:
    template = tmp_path / "template"
    os.mkfifo(template)  # Loading waits for it.
    with serve("--api-key", "s3cret", "--ctx", 64, "--chat-template", template, ready=False) as server:
        page.goto(server.url)
        for key, shown in [("wrong", "That key was refused."), ("s3cret", "Loading")]:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        template.write_text(reciter.TEMPLATE)
        say(page, "1" * 100)
        expect(page.locator(".note")).to_contain_text("maximum context length is 64")
        expect(page.get_by_label("Message", exact=True)).to_have_value("1" * 100)
        say(page, "Hi")
        expect(page.locator(".assistant .text").last).to_have_text(HELLO)
