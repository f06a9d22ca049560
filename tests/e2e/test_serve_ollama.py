"""The Ollama routes, through the official client."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import ollama
import pytest

from harness import reciter
from harness.server import Server

HI = [{"role": "user", "content": "Hi"}]
HELLO = "Hello, world! How are you?"


@pytest.fixture
def client(server: Server) -> Iterator[ollama.Client]:
    with server.ollama() as opened:
        yield opened


def script(name: str, **options: Any) -> dict[str, Any]:
    return {"logit_bias": reciter.bias(name)} | options


def weather(city: str, days: int) -> str:
    """The forecast.

    Args:
        city: Where.
        days: For how long.
    """
    return f"{days} days of rain in {city}"


def test_describes_the_model(server: Server, client: ollama.Client) -> None:
    [listed] = client.list().models
    [running] = client.ps().models
    assert listed.model == running.model == "reciter"
    assert listed.details is not None
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    assert (running.context_length, running.size_vram) == (reciter.CONTEXT, 0)
    shown = client.show("any")
    assert (shown.template, shown.capabilities) == (reciter.TEMPLATE, ["completion", "tools", "thinking"])
    assert shown.modelinfo is not None
    assert shown.modelinfo["llama.context_length"] == reciter.CONTEXT
    assert [int(part) for part in server.ask("/api/version").json()["version"].split(".")] >= [0, 9, 0]


def test_chat(server: Server, client: ollama.Client) -> None:
    answer = client.chat("mine:latest", HI)
    assert (answer.model, answer.message.content, answer.done_reason) == ("mine:latest", HELLO, "stop")
    assert answer.eval_count == 7
    # The six gaps between the tokens lie within the total.
    assert 0 < (answer.eval_duration or 0) * 6 / 7 < (answer.total_duration or 0)
    parts = list(client.chat("m", HI, stream=True))
    assert [part.message.content for part in parts] == [*reciter.SCRIPTS["hello"], ""]
    assert [part.done for part in parts] == [False] * 6 + [True]

    streamed = server.ask("/api/chat", {"messages": HI})  # Streaming is the default.
    assert streamed.headers["Content-Type"] == "application/x-ndjson"
    assert json.loads(streamed.body.splitlines()[-1])["timings"]["predicted_n"] == 7


def test_counts_are_whole_and_give_true_rates(server: Server) -> None:
    def ask(**options: Any) -> Any:
        body = {"messages": [{"role": "user", "content": "Once more. " * 40}], "stream": False}
        return server.ask("/api/chat", body | {"options": options}).json()

    def rate(answer: Any, phase: str) -> float:
        return float(answer[phase + "_count"] / answer[phase + "_duration"] * 1e9)

    fresh, repeated = ask(), ask(num_predict=2)
    assert repeated["prompt_eval_count"] == fresh["prompt_eval_count"] == repeated["timings"]["cache_n"] + 1
    assert (fresh["eval_count"], repeated["eval_count"]) == (7, 2)
    for answer in [fresh, repeated]:
        assert rate(answer, "prompt_eval") == pytest.approx(answer["timings"]["prompt_per_second"], rel=1e-3)
        assert rate(answer, "eval") == pytest.approx(answer["timings"]["predicted_per_second"], rel=1e-3)

    # A lone token's time is that of the latest token that was decoded.
    one = ask(num_predict=1)
    assert one["eval_count"] == 1
    assert rate(one, "eval") == pytest.approx(rate(repeated, "eval"), rel=1e-3)
    assert ask(num_predict=0)["prompt_eval_count"] == 0


def test_a_lone_token_before_any_decode_has_its_share_of_the_step(serve: Callable[..., Server]) -> None:
    with serve() as server:
        body = {"prompt": "1" * 24, "raw": True, "stream": False, "options": {"num_predict": 1}}
        one = server.ask("/api/generate", body).json()
    assert (one["prompt_eval_count"], one["eval_count"]) == (24, 1)
    assert 0 < one["eval_duration"] * 24 <= one["timings"]["prompt_ms"] * 1e6


def test_options(client: ollama.Client) -> None:
    cut = client.chat(
        "m", HI, options=ollama.Options(num_predict=2, num_ctx=8, seed=1, temperature=0, mirostat=0)
    )
    assert (cut.message.content, cut.done_reason) == ("Hello, wor", "length")
    assert (
        client.chat("m", HI, options=script("stops", stop=["END"], num_predict=-1)).message.content
        == "one EN two "
    )
    parts = client.generate("m", "Hi", options=script("split"), stream=True)
    assert "".join(part.response or "" for part in parts) == "café 🙂 bad\ufffdbyte \ufffd"
    logprobs = client.chat("m", HI, logprobs=True, top_logprobs=2).logprobs or []
    assert [(entry.token, len(entry.top_logprobs or [])) for entry in logprobs] == [
        (t, 2) for t in reciter.SCRIPTS["hello"]
    ]


def test_thinking(client: ollama.Client) -> None:
    answer = client.chat("m", HI, think=True, options=script("think"))
    assert (answer.message.thinking, answer.message.content) == ("Let me see.", "It is 4.")
    parts = list(client.generate("m", "Hi", think="high", options=script("think"), stream=True))
    assert "".join(part.thinking or "" for part in parts) == "Let me see."
    assert (client.chat("m", HI, think=False).prompt_eval_count or 0) > (answer.prompt_eval_count or 0)


def test_a_tool_is_called_and_its_result_goes_back(server: Server, client: ollama.Client) -> None:
    message = client.chat("m", HI, tools=[weather], options=script("call")).message
    [call] = message.tool_calls or []
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Zürich", "days": 2})
    parts = client.chat("m", HI, tools=[weather], options=script("tagged"), stream=True)
    arguments = [call.function.arguments for part in parts for call in part.message.tool_calls or []]
    assert arguments == [{"city": "1984", "days": 3}]

    answer = client.chat("m", [*HI, message, {"role": "tool", "tool_name": "weather", "content": "Rain"}])
    prompt = (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        "I will look.<tool_call>weather city=Zürich days=2</tool_call>"
        "<|im_end|>\n<|im_start|>tool\nRain<|im_end|>\n<|im_start|>assistant\n"
    )
    assert answer.prompt_eval_count == len(server.ask("/tokenize", {"content": prompt}).json()["tokens"])


def test_generate(server: Server, client: ollama.Client) -> None:
    prompt = "<|im_start|>system\nBe kind<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    tokens = server.ask("/tokenize", {"content": prompt}).json()["tokens"]
    first = client.generate("m", "Hi", system="Be kind")
    context = list(first.context or [])
    assert (first.response, context[:-7]) == (HELLO, tokens)
    *_, last = client.generate("m", "Hi", system="Be kind", context=context, stream=True)
    assert last.context == context * 2
    assert client.generate("m", "a", raw=True).prompt_eval_count == 1


def test_a_request_without_a_prompt_only_loads(client: ollama.Client) -> None:
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"format": {"not": {}}}, "format"),
        ({"options": {"n": 2}}, "options.n"),
        ({"messages": [{"role": "user", "images": [b"png"]}]}, r"messages\[0\].images"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"mirostat": 2}, "stream": True}, "options.mirostat"),
    ],
)
def test_errors_are_in_ollamas_form(client: ollama.Client, options: dict[str, Any], name: str) -> None:
    with pytest.raises(ollama.ResponseError, match=f"^'{name}' must.*400"):
        list(client.chat("m", **{"messages": HI} | options))
