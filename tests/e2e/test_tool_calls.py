"""Each family's calls through the server, under its real template: read, cut off and sent back."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from harness import reciter
from harness.edited_gguf import EditedGguf
from harness.program import Tandem
from harness.server import Server

ASK = {"role": "user", "content": "What is the weather in postcode 10001 for 2 days?"}
PROPERTIES = {"postcode": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {
    "name": "weather",
    "description": "Gets the weather forecast.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["postcode", "days"]},
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = ("weather", {"postcode": "10001", "days": 2})
ARGUMENTS = '{"postcode": 10001, "days": "2"}'  # Both of the wrong type.


class Family(NamedTuple):
    pieces: list[str]  # A call, as tokens.
    control: tuple[str, ...] = ()


GEMMA = Family(
    ["<|tool_call>", "call:weather{days:", '<|"|>', '2<|"|>,postcode:10001}', "<tool_call|>"],
    ("<|tool_call>", '<|"|>', "<tool_call|>"),
)
HARMONY = Family(
    [
        "<|channel|>",
        "commentary to=functions.weather ",
        "<|constrain|>",
        "json",
        "<|message|>",
        ARGUMENTS[:-1],
        "}",
    ],
    ("<|channel|>", "<|constrain|>", "<|message|>"),
)
GLIMMER = Family(
    [
        " to=weather<|message|>",
        '<atem:function_calls>\n<atem:invoke name="weather">\n<atem:parameter name="postcode">10001',
        '</atem:parameter>\n<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n',
        "</atem:function_calls>",
    ],
)
FAMILIES = {
    "qwen3": Family(
        ["<tool_call>", '\n{"name": "weather", "arguments":', f" {ARGUMENTS}}}", "\n</tool_call>"]
    ),
    # Its template opens the reasoning, which this call never closes.
    "qwen3_5_think": Family(
        [
            "Hm.\n<tool_call>\n<function=weather>\n",
            "<parameter=postcode>\n10001\n<parameter=days>\n2\n</parameter>\n",
            "</function>",
        ],
    ),
    "llama3_1": Family(
        ["<|python_tag|>", '{"name": "weather", "parameters":', f" {ARGUMENTS}", "}"], ("<|python_tag|>",)
    ),
    "llama3_2": Family(['{"name": "weather", "parameters":', f" {ARGUMENTS}", "}"]),
    "mistral_medium_3_5": Family(
        ["[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS[:-1], "}"], ("[TOOL_CALLS]", "[ARGS]")
    ),
    "deepseek_r1_distill": Family(
        [
            "Hm.\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n",
            ARGUMENTS + "\n```",
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ],
    ),
    **dict.fromkeys(["gemma4", "gemma4_v2", "gemma4_v10"], GEMMA),
    "gptoss": HARMONY,
    **dict.fromkeys(["muse_glimmer", "muse_glimmer_v2"], GLIMMER),
    "smollm2": Family(['<tool_call>[{"name": "weather", "arguments":', f" {ARGUMENTS}}}]", "</tool_call>"]),
}


def ask(server: Server, **fields: Any) -> dict[str, Any]:
    request = {"messages": [ASK], "tools": TOOLS, "temperature": 0} | fields
    answer = server.ask("/v1/chat/completions", request)
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0] | answer.json()["usage"]


def calls_in(message: dict[str, Any]) -> list[Any]:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def after(*calls: dict[str, Any], result: str) -> list[Any]:
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    return [ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_call_is_read_and_sent_back(
    tandem: Tandem, trl_templates: zipfile.Path, tmp_path: Path, name: str
) -> None:
    family = FAMILIES[name]
    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    scripts = {"hello": family.pieces}
    model = reciter.write(tmp_path / "model.gguf", template, family.control, scripts)
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        whole = ask(server)
        assert (calls_in(whole["message"]), whole["finish_reason"]) == ([CALL], "tool_calls")
        assert not whole["message"]["content"]
        chunks = server.ask(
            "/v1/chat/completions", {"messages": [ASK], "tools": TOOLS, "stream": True}
        ).events()
        assert [call for chunk in chunks for call in calls_in(chunk["choices"][0]["delta"])] == [CALL]

        cut = ask(server, max_tokens=len(family.pieces) - 1)
        assert (calls_in(cut["message"]), cut["finish_reason"]) == ([], "length")

        # Each digit is a token, so the count shows that the calls and the results are in the prompt.
        def prompt_tokens(postcode: str, result: str) -> int:
            function = {"name": "weather", "arguments": json.dumps({"postcode": postcode})}
            first = whole["message"]["tool_calls"][0] | {"function": function}
            return ask(server, messages=after(first, first | {"id": "other"}, result=result))["prompt_tokens"]

        least = prompt_tokens("1", "1")
        assert (prompt_tokens("1234", "1"), prompt_tokens("1", "123456")) == (least + 6, least + 10)


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gptoss", ["<|channel|>final<|message|>Write ", "<|channel|>final<|message|>", " first."]),
        ("gptoss", [" to=browser.search", "<|channel|>analysis<|message|>", '{"query": "x"}']),
        ("gptoss", ["<|channel|>analysis<|message|>Or ", "<|channel|>final<|message|>", "?<|end|>"]),
        ("mistral_medium_3_5", ["[THINK]", "Hm.", "[/THINK]", "Yes."]),
        ("qwen3_5_think", ["Hm.\n</think>\n\n", "Close it with ", "</think>", " at the end."]),
        ("deepseek_r1_distill", ["Hm.\n</think>\n\n", "Close it with ", "</think>", " at the end."]),
    ],
)
def test_any_reply_is_taken_back_with_its_text(tandem, trl_templates, tmp_path, name, pieces):
    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    model = reciter.write(tmp_path / "model.gguf", template, scripts={"hello": pieces})
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        for limit in range(1, len(pieces) + 2):
            message = ask(server, max_tokens=limit)["message"]
            shown = server.ask("/apply-template", {"messages": [ASK, message, ASK], "tools": TOOLS})
            assert shown.status == 200, shown.body
            assert (message["content"] or "").strip() in shown.json()["prompt"]

            request = {"messages": [ASK], "max_tokens": limit}
            reply = {"role": "assistant", "content": server.ask("/v1/messages", request).json()["content"]}
            assert server.ask("/v1/messages", request | {"messages": [ASK, reply, ASK]}).status == 200
            request = {"input": [ASK], "max_output_tokens": limit}
            output = server.ask("/v1/responses", request).json()["output"]
            assert server.ask("/v1/responses", request | {"input": [ASK, *output, ASK]}).status == 200
            request = {"messages": [ASK], "stream": False, "options": {"num_predict": limit}}
            reply = server.ask("/api/chat", request).json()["message"]
            assert server.ask("/api/chat", request | {"messages": [ASK, reply, ASK]}).status == 200


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_text_beside_a_call_stays_in_the_prompt(tandem, trl_templates, tmp_path, name):
    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turn = after(call, result="Rain")
    turn[1] |= {"content": "I will look.", "parts": [{"type": "text", "text": "I will look."}]}
    answer = {"role": "assistant", "content": "It rains."}
    model = reciter.write(tmp_path / "model.gguf", template)
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        for rest in [[], [ASK], [answer, ASK], [ASK, answer, ASK]]:
            shown = server.ask("/apply-template", {"messages": turn + rest, "tools": TOOLS}).json()
            assert shown["prompt"].count("I will look.") == 1


def test_mistrals_thinking_comes_apart(tandem: Tandem, trl_templates: zipfile.Path, tmp_path: Path) -> None:
    family = FAMILIES["mistral_medium_3_5"]
    template = (trl_templates / "mistral_medium_3_5.jinja").read_text(encoding="utf-8")
    scripts = {"hello": ["[THINK]", "Hm [1].", "[/THINK]", "Wait.", *family.pieces]}
    model = reciter.write(
        tmp_path / "model.gguf", template, [*family.control, "[THINK]", "[/THINK]"], scripts
    )
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        message = ask(server)["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm [1].", "Wait.")
        assert calls_in(message) == [CALL]
        request = {"messages": [ASK], "tools": TOOLS, "stream": False}
        message = server.ask("/api/chat", request).json()["message"]
        assert (message["thinking"], message["content"], len(message["tool_calls"])) == (
            "Hm [1].",
            "Wait.",
            1,
        )
        assert "thinking" in server.ask("/api/show", {}).json()["capabilities"]

        # A reply that is continued gains two tags and no line breaks. In a user's text, a tag stays text.
        def prompt_tokens(**reply: str) -> int:
            return ask(server, messages=[ASK, {"role": "assistant"} | reply], max_tokens=1)["prompt_tokens"]

        assert prompt_tokens(content="1", reasoning_content="2") == prompt_tokens(content="1") + 3
        counts = [
            ask(server, messages=[{"role": "user", "content": text}], max_tokens=1)["prompt_tokens"]
            for text in ["1", "[THINK]"]
        ]
        assert counts[1] > counts[0]


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("gemma4_v10", ["<|channel>", "thought\nHm.\n", "<channel|>", "Wait."]),
        (
            "gptoss",
            [
                "<|channel|>analysis<|message|>Hm.",
                "<|end|>",
                "<|start|>",
                "assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
            ],
        ),
        (
            "muse_glimmer_v2",
            [
                " to=self",
                "<|message|>",
                "Hm.",
                "<|eom|>",
                "<|start|>",
                "assistant to=user<|message|>Wait.<|eom|><|start|>assistant",
            ],
        ),
    ],
)
def test_thinking_text_and_a_call_come_apart_on_every_api(tandem, trl_templates, tmp_path, name, before):
    family = FAMILIES[name]
    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    tags = [*family.control, *(piece for piece in before if piece[0] + piece[-1] == "<>")]
    model = reciter.write(tmp_path / "model.gguf", template, tags, {"hello": before + family.pieces})
    # llama.cpp's converter gives Gemma's tags the type of added words.
    edited = EditedGguf(model)
    types = zip(edited.keys["tokenizer.ggml.tokens"], edited.keys["tokenizer.ggml.token_type"], strict=True)
    edited.keys["tokenizer.ggml.token_type"] = [
        4 if "gemma" in name and t in tags else kind for t, kind in types
    ]
    with Server(tandem.path, edited.save(tmp_path / "m"), "--dies", "cpu:1", "--threads", 1) as server:
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        message = ask(server, **thinking)["message"]
        assert (message["reasoning_content"], message["content"], calls_in(message)) == (
            "Hm.",
            "Wait.",
            [CALL],
        )

        request = {"messages": [ASK], "tools": TOOLS, "stream": False, "think": True}
        reply = server.ask("/api/chat", request).json()["message"]
        assert (reply["thinking"], reply["content"], reply["tool_calls"][0]["function"]["arguments"]) == (
            "Hm.",
            "Wait.",
            CALL[1],
        )
        assert {"thinking", "tools"} <= set(server.ask("/api/show", {}).json()["capabilities"])

        request = {"messages": [ASK], "max_tokens": 99, "thinking": {"type": "adaptive"}}
        unit = {"unit": {"enum": [1, 2], "default": 1}}  # As it is, gpt-oss's template would fail on this.
        request["tools"] = [
            {"name": "weather", "input_schema": {"type": "object", "properties": PROPERTIES | unit}}
        ]
        thought, text, call = server.ask("/v1/messages", request).json()["content"]
        assert (thought["thinking"], text["text"], call["input"]) == ("Hm.", "Wait.", CALL[1])

        request = {"input": [ASK], "tools": [{"type": "function", **WEATHER, "strict": False}]}
        thought, text, call = server.ask("/v1/responses", request | {"reasoning": {"effort": "low"}}).json()[
            "output"
        ]
        assert [thought["content"][0]["text"], text["content"][0]["text"]] == ["Hm.", "Wait."]
        assert json.loads(call["arguments"]) == CALL[1]

        # The whole reply goes back, and a tag in the result or in an argument takes more tokens than a digit.
        def prompt_tokens(result="1", argument="1", **changes):
            call = message["tool_calls"][0] | {
                "function": {"name": "weather", "arguments": {"postcode": argument}}
            }
            answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
            reply = message | {"tool_calls": [call]} | changes
            return ask(server, messages=[ASK, reply, answer], max_tokens=1, **thinking)["prompt_tokens"]

        least = prompt_tokens()
        assert prompt_tokens(content="Wait.12", reasoning_content="Hm.345") == least + 5
        assert min(min(prompt_tokens(result=tag), prompt_tokens(argument=tag)) for tag in tags) > least


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_thinking_2507", "qwen2_5"])
def test_no_think_gives_an_answer_at_once_or_a_warning(
    tandem: Tandem, trl_templates: zipfile.Path, tmp_path: Path, name: str
) -> None:
    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    model = reciter.write(tmp_path / "model.gguf", template, scripts={"hello": ["Hello"]})
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1, "--no-think") as server:
        assert ask(server, tools=None)["message"]["content"] == "Hello"
        assert ("--no-think has no effect" in server.log()) == (name == "qwen2_5")


@pytest.mark.full
def test_smollm2_calls_a_tool_and_uses_its_result(tandem: Tandem, real_model: Callable[..., Path]) -> None:
    model = real_model("HuggingFaceTB/SmolLM2-1.7B-Instruct", optional=True)
    with Server(tandem.path, model, "--dies", "cpu:1", "--ctx", 1024, "--threads", 2) as server:
        message = ask(server, max_tokens=60)["message"]
        assert calls_in(message) == [CALL]
        answer = ask(server, messages=after(*message["tool_calls"], result="Snow, -7 C"), max_tokens=40)
        assert "-7" in answer["message"]["content"]
        strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
        assert calls_in(ask(server, tools=strict, tool_choice="required", max_tokens=60)["message"]) == [CALL]


def test_a_smollm2_that_was_not_taught_to_call_tools_refuses_them(tandem: Tandem, smollm2: Path) -> None:
    with Server(tandem.path, smollm2, "--dies", "cpu:2", "--ctx", 256) as server:
        answer = server.ask("/v1/chat/completions", {"messages": [ASK], "tools": TOOLS})
        assert (answer.status, b"does not support tools" in answer.body) == (400, True)
        assert server.ask("/api/show", {}).json()["capabilities"] == ["completion"]
