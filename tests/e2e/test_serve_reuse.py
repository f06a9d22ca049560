"""Prefix reuse: what chats gain from it, and what one client can learn of another's prompt."""

import pytest

from harness import hugging_face
from harness.server import Server

SYSTEM = {"role": "system", "content": "You are the assistant of a bank. " * 8}


def cached(server: Server, text: str, **fields: object) -> int:
    body = {"messages": [SYSTEM, {"role": "user", "content": text}], "max_tokens": 1} | fields
    return int(
        server.ask("/v1/chat/completions", body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    )


def test_a_pin_cannot_be_read_a_digit_at_a_time(server: Server) -> None:
    counts = set()
    for digit in range(10):
        cached(server, "My PIN is 493817.")
        counts.add(cached(server, f"My PIN is {digit}00000."))
    assert len(counts) == 1
    assert cached(server, "My PIN is 493817.") > max(counts) > 64


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe", "gemma3"])
def test_a_guess_that_is_left_first_outlasts_the_pin_right_or_wrong(
    tandem, tiny_model, tmp_path, architecture
):
    def reused(prompt):
        answer = server.ask("/v1/completions", {"prompt": prompt, "max_tokens": 1})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    windowed = architecture == "gemma3"
    model = hugging_face.write(tmp_path, architecture) if windowed else tiny_model(architecture, width=64)
    with Server(tandem.path, model, "--dies", "cpu:1", "--ctx", 1024, "--chunk", 64) as server:
        for digit in range(40, 50):
            known = [digit, *range(10, 90)]
            reused([*known, digit])
            assert reused([*known, 44, 49, 43, 48]) == (len(known) + 1 if digit == 44 else 64)
            assert reused([*known, digit, 7]) == len(known) + 1
        assert (server.metric("snapshots") > 0) == (architecture != "qwen3")


def test_a_salt_and_cache_prompt_are_honoured(server: Server) -> None:
    cached(server, "Hello")
    assert cached(server, "Hello") > 0
    assert cached(server, "Hello", cache_prompt=False) == 0
    assert cached(server, "Hello", cache_salt="mine") == 0
    assert cached(server, "Hello", cache_salt="mine") > 0


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe"])
def test_twelve_chats_take_turns_in_a_pool_that_holds_three(
    tandem, tiny_model, trl_templates, tmp_path, dies, architecture
):
    template = tmp_path / "template.jinja"
    template.write_text((trl_templates / "qwen3_5_think.jinja").read_text(encoding="utf-8"), encoding="utf-8")
    flags = ["--dies", dies, "--chat-template", template, "--ctx", 1024, "--cache-tokens", 2048]
    chats = [[{"role": "user", "content": f"Chat {chat} says hello. " * 36}] for chat in range(12)]
    with Server(tandem.path, tiny_model(architecture, width=64), *flags) as server:
        for turn in range(3):
            for messages in chats:
                body = {"messages": messages, "max_tokens": 3}
                usage = server.ask("/v1/chat/completions", body).json()["usage"]
                share = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
                assert share > 0.9 or turn == 0
                messages += [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "And?"}]
        assert server.metric("cache_host_bytes") > server.metric("snapshot_bytes")


def test_a_pool_below_the_context_is_refused_or_shortens_it(tandem, tiny_model):
    model = tiny_model("qwen3")
    errors = tandem("serve", model, "--port", 0, "--ctx", 512, "--cache-tokens", 100, status=2).stderr
    assert "--cache-tokens 100 cannot hold one sequence of --ctx 512" in errors
    with Server(tandem.path, model, "--dies", "cpu:2", "--cache-tokens", 100, "--parallel", 256) as server:
        assert "for 256 at once with up to 100 tokens" in server.log()
