"""Constrained replies of a random model, judged by the jsonschema package and by pydantic."""

import json
import random
import re
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import anthropic
import jsonschema
import pydantic
import pytest

from harness import babbler
from harness.program import Tandem, run
from harness.server import PATIENCE, Server

HI = [{"role": "user", "content": "Hi"}]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
FORMATS += ["uri-reference", "json-pointer", "relative-json-pointer"]
PATTERNS = [
    r"^[A-Z]{2}-\d{3}$",
    r"^\S+ [^a-z\s]$",
    "ab|^c",
    r"^(é|\w){1,3}\.$",
    "^[^/]+/.$",
    r"^(a\d+)?(b+c)?(xy?){2,}$",
]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, lt=30)
    name: str | None = pydantic.Field(max_length=5)


class Owner(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)
    share: float = pydantic.Field(gt=0, le=1)


def random_pattern(rng: random.Random, depth: int = 0) -> str:
    def term() -> str:
        atom = rng.choice(["a", "[b-d]", r"\d", "-", "é"])
        counts = ["", "", "", "?", "*", "+", "{2}", "{2,}", "{0,2}", "{1,40}", "{0,129}"]
        if depth < 2 and rng.random() < 0.3:
            return f"({'|'.join(random_pattern(rng, depth + 1) for _ in range(rng.randint(1, 2)))})" + (
                rng.choice(counts[:-2])
            )
        return atom + rng.choice(counts)

    return "".join(term() for _ in range(rng.randint(1, 3)))


def random_schema(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    def some(**keywords: Any) -> dict[str, Any]:
        return {key: value for key, value in keywords.items() if rng.random() < 0.5}

    def inner() -> dict[str, Any]:
        return random_schema(rng, depth + 1)

    low = rng.choice([-100, -1.5, 0, 0.1, 7, 1e10])
    high = low + rng.choice([2.5, 10, 1e6])
    least = rng.choice([0, 1, 2, 11])
    leaves: list[Callable[[], dict[str, Any]]] = [
        lambda: {"type": rng.choice(["string", ["string", "null"], "boolean", ["string", "integer"]])},
        lambda: {"type": "string"} | some(minLength=least, maxLength=least + rng.choice([0, 2, 33])),
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS)},
        lambda: {"type": "string", "format": rng.choice(FORMATS)} | some(minLength=1, maxLength=254),
        lambda: (
            {"type": rng.choice(["integer", "number"])}
            | some(minimum=low, exclusiveMinimum=low, maximum=high, exclusiveMaximum=high)
        ),
        lambda: {"type": "integer", "multipleOf": 3} | rng.choice([{}, {"minimum": -7, "maximum": 50}]),
        lambda: {"enum": rng.sample(["a", "null", 'q"\n', "é", 1, 2.5, None, [1], {"a": "b"}], 3)},
        lambda: {},
    ]
    branches: list[Callable[[], dict[str, Any]]] = [
        lambda: random_object(rng, depth) | some(minProperties=1, maxProperties=3),
        lambda: {"type": "object", "additionalProperties": inner()} | some(minProperties=1, maxProperties=2),
        lambda: {"type": "array", "items": inner()} | some(prefixItems=[inner()], minItems=2, maxItems=3),
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"allOf": [random_object(rng, depth), {"required": ["z"]}]},
        lambda: {
            "oneOf": [
                {"type": "object", "properties": {"k": {"const": k}, "v": inner()}, "required": ["k"]}
                for k in "xy"
            ]
        },
    ]
    return rng.choice(leaves + branches * (depth < 2))()


def random_object(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    keys = rng.sample(["a", "b", "a b", "é", "type", "$ref"], 3)
    properties = {key: random_schema(rng, depth + 1) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[: rng.randrange(4)]}


def validate(text: str, schema: dict[str, Any]) -> None:
    pydantic.TypeAdapter(Any).validate_json(text)  # Its parser is stricter than Python's.
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    assert set(FORMATS) <= set(checker.checkers)
    jsonschema.Draft202012Validator(schema, format_checker=checker).validate(json.loads(text))


def babble(server: Server, seed: int = 0, more_ends: bool = False, **fields: Any) -> dict[str, Any]:
    sampling = {"seed": seed, "temperature": 1.5, "top_k": [200, 0][seed % 2], "top_p": 1, "max_tokens": 1500}
    bias = babbler.bias(4) | babbler.bias(2, babbler.TRAPS) | babbler.bias(9, ["<|im_end|>", "</think>"])
    bias |= babbler.bias(5, babbler.MORE_ENDS) if more_ends else {}
    answer = server.ask("/v1/chat/completions", {"messages": HI, "logit_bias": bias} | sampling | fields)
    assert answer.status == 200, (answer.body, fields)
    return answer.json()["choices"][0] | answer.json()["usage"]


def most_end(check: Callable[[int], bool], count: int) -> None:
    """`check` says whether the reply for a seed ended by itself, having validated it if so."""
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(check, range(count))) >= 0.8 * count


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    template = "{# <tool_call> #}{{ tools | length if tools }}{{ messages[-1].content }}"
    return babbler.write(tmp_path_factory.mktemp("babbler") / "model.gguf", template)


@pytest.fixture(scope="module")
def babbling(tandem: Tandem, model: Path) -> Iterator[Server]:
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.full)])
def test_a_reply_that_stops_validates(tandem: Tandem, model: Path, dies: str, count: int) -> None:
    def check(seed: int) -> bool:
        schema = random_schema(random.Random(seed))
        reply = babble(
            server, seed, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )
        if reply["finish_reason"] == "stop":
            validate(reply["message"]["content"], schema)
        return reply["finish_reason"] == "stop"

    with Server(tandem.path, model, "--dies", dies, "--scheme", "tp", "--threads", 2) as server:
        most_end(check, count)
        with pytest.raises(pydantic.ValidationError):
            validate(babble(server)["message"]["content"], {})


@pytest.mark.parametrize("count", [200, pytest.param(3000, marks=pytest.mark.full)])
def test_a_reply_matches_any_pattern_and_its_lengths(tandem: Tandem, model: Path, count: int) -> None:
    def check(seed: int) -> bool:
        rng = random.Random(seed // 4)
        pattern = f"^{random_pattern(rng)}$"
        schema = {"type": "string", "pattern": pattern}
        if rng.random() < 0.3:
            schema = schema | {"pattern": pattern[:-1] + "x*$", "minLength": 5, "maxLength": 300}
        reply = babble(server, seed, json_schema=schema, max_tokens=200)
        if reply["finish_reason"] == "stop":
            text = json.loads(reply["message"]["content"])
            assert re.fullmatch(schema["pattern"], text), schema
            assert schema.get("minLength", 0) <= len(text) <= schema.get("maxLength", 1000), schema
        return reply["finish_reason"] == "stop"

    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        most_end(check, count)


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "llama3_1",
        "mistral_medium_3_5",
        "deepseek_r1_distill",
        "smollm2",
        "gemma4_v10",
        "gptoss",
        "muse_glimmer",
    ],
)
def test_a_forced_call_validates_in_each_family(
    tandem: Tandem, trl_templates: zipfile.Path, tmp_path: Path, name: str, count: int
) -> None:
    def check(seed: int) -> bool:
        schemas = {tool: random_object(random.Random(f"{name} {tool} {seed}")) for tool in ["f", "fg"]}
        tools = [
            {"type": "function", "function": {"name": k, "strict": True, "parameters": v}}
            for k, v in schemas.items()
        ]
        reply = babble(
            server, seed, more_ends, tools=tools, tool_choice="required", parallel_tool_calls=seed % 4 == 0
        )
        for call in reply["message"].get("tool_calls", []):
            validate(call["function"]["arguments"], schemas[call["function"]["name"]])
        assert reply["finish_reason"] == "length" or (
            reply["finish_reason"],
            reply["message"]["content"],
        ) == ("tool_calls", None)
        return reply["finish_reason"] == "tool_calls"

    template = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    more_ends = any(end in template for end in babbler.MORE_ENDS)
    model = babbler.write(tmp_path / "model.gguf", template, more_ends)
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        most_end(check, count)


def test_each_apis_own_client_parses_a_reply(babbling: Server) -> None:
    extra = {"logit_bias": babbler.bias(), "seed": 1, "temperature": 1}
    with babbling.openai() as client:
        chat = client.chat.completions.parse(model="m", messages=HI, response_format=Owner, extra_body=extra)
        assert isinstance(chat.choices[0].message.parsed, Owner)
        assert isinstance(
            client.responses.parse(model="m", input="Hi", text_format=Owner, extra_body=extra).output_parsed,
            Owner,
        )
        text = client.completions.create(
            model="m",
            prompt="Hi",
            max_tokens=900,
            extra_body=extra | {"json_schema": Pet.model_json_schema()},
        )
        Pet.model_validate_json(text.choices[0].text)
    with anthropic.Anthropic(
        base_url=babbling.url, api_key="none", max_retries=0, timeout=PATIENCE
    ) as claude:
        asked: dict[str, Any] = {"model": "m", "messages": HI, "max_tokens": 900, "extra_body": extra}
        output = {"format": {"type": "json_schema", "schema": Owner.model_json_schema()}}
        Owner.model_validate_json(claude.messages.create(**asked, output_config=output).content[0].text)
        tool = {"name": "f", "strict": True, "input_schema": Pet.model_json_schema()}
        Pet.model_validate(
            claude.messages.create(**asked, tools=[tool], tool_choice={"type": "tool", "name": "f"})
            .content[0]
            .input
        )
    ollama = babbling.ollama()
    Owner.model_validate_json(
        ollama.chat("m", HI, format=Owner.model_json_schema(), options=extra).message.content
    )
    pieces = ollama.generate(
        "m", "Hi", format="json", options=extra | {"logit_bias": babbler.bias(6)}, stream=True
    )
    assert isinstance(json.loads("".join(piece.response for piece in pieces)), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= item ("+" item){2}  # Three.\nitem ::= [0-9] | "é"'}, r"[0-9é](\+[0-9é]){2}"),
        ({"guided_regex": r"a\d{3}"}, r"a\d{3}"),
        ({"structured_outputs": {"choice": ['a "b"', "c\\"]}}, r'a "b"|c\\'),
        ({"grammar": 'root ::= "a"{1,5}', "ignore_eos": True}, "aaaaa"),
    ],
)
def test_a_grammar_holds(babbling: Server, fields: dict[str, Any], pattern: str) -> None:
    for seed in range(3):
        reply = babble(babbling, seed, **fields)
        assert (bool(re.fullmatch(pattern, reply["message"]["content"])), reply["finish_reason"]) == (
            True,
            "stop",
        )


def test_json_that_is_cut_short_does_not_end_with_stop(babbling: Server) -> None:
    schema = {"const": [1, 2]}
    assert babble(babbling, json_schema=schema, stop=",")["finish_reason"] == "length"
    digit = babbler.bias(0, ["1"])
    refused = babbling.ask(
        "/v1/chat/completions", {"messages": HI, "json_schema": schema, "stop_token_ids": [*map(int, digit)]}
    )
    assert (refused.status, b"stop_token_ids" in refused.body) == (400, True)


def test_a_thinking_budget_ends_the_thinking(tandem: Tandem, tmp_path: Path) -> None:
    model = babbler.write(tmp_path / "model.gguf", "{{ messages[-1].content }}<think>")
    letters = babbler.bias(50, ["a"])
    with Server(tandem.path, model, "--dies", "cpu:1", "--threads", 1) as server:
        for budget in [{"thinking_budget_tokens": 7}, {"reasoning": {"max_tokens": 7}}]:
            message = babble(server, logit_bias=letters, max_tokens=30, **budget)["message"]
            assert (message["reasoning_content"], message["content"][:5]) == ("a" * 7, "aaaaa")
        thinking = {"type": "enabled", "budget_tokens": 7}
        request = {"messages": HI, "max_tokens": 30, "logit_bias": letters, "thinking": thinking}
        assert server.ask("/v1/messages", request).json()["content"][0]["thinking"] == "a" * 7


@pytest.mark.parametrize(
    ("path", "fields", "field", "cause"),
    [
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format.json_schema.schema",
            "'not'",
        ),
        ("/v1/chat/completions", {"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
        ("/v1/chat/completions", {"grammar": "root ::= (", "stream": True}, "grammar", "line 1"),
        ("/v1/chat/completions", {"grammar": "#" * 70_000}, "grammar", "64 KiB"),
        (
            "/v1/chat/completions",
            {"grammar": 'root ::= "a"', "format": "json"},
            "grammar",
            "'format' gives a format",
        ),
        ("/v1/chat/completions", {"json_schema": {"enum": [*range(60_000)]}}, "json_schema", "256 KiB"),
        (
            "/v1/chat/completions",
            {"format": "json", "messages": [*HI, {"role": "assistant", "content": "{"}]},
            "format",
            "continued",
        ),
        (
            "/v1/messages",
            {"tools": [{"name": "f", "strict": True, "input_schema": {"if": {}}}]},
            "tools[0].input_schema",
            "'if'",
        ),
        ("/api/chat", {"format": {"uniqueItems": True}}, "format", "'uniqueItems'"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(
    babbling: Server, path: str, fields: dict[str, Any], field: str, cause: str
) -> None:
    answer = babbling.ask(path, {"messages": HI} | fields)
    error = answer.json()["error"]
    message = error if isinstance(error, str) else error["message"]
    assert (answer.status, message.startswith(f"'{field}' must"), cause in message) == (400, True, True), (
        message
    )


def test_an_object_may_require_thousands_of_members(babbling: Server) -> None:
    names = [f"p{index}" for index in range(3000)]
    schema = {"properties": {name: {"type": "integer"} for name in names}, "required": names}
    assert babble(babbling, json_schema=schema, max_tokens=40)["message"]["content"].startswith("{")


def test_grammars_that_ran_out_of_time_give_up_their_turns(babbling: Server) -> None:
    def refusal(most: int) -> str:  # Each would take minutes.
        members = {f"p{i}": {"type": "string", "pattern": f"^.{{1,{most}}}x{i}$"} for i in range(4000)}
        answer = babbling.ask(
            "/v1/chat/completions", {"messages": HI, "json_schema": {"properties": members}}
        )
        return str(answer.json()["error"]["message"])

    with ThreadPoolExecutor(4) as pool:
        assert all("to compile" in message for message in pool.map(refusal, range(60, 64)))
    assert "to compile" in refusal(60)
    assert babble(babbling, json_schema={"const": "next"})["message"]["content"] == '"next"'


def test_run_takes_a_schema_as_editors_save_it(tandem: Tandem, model: Path, tmp_path: Path) -> None:
    schema = tmp_path / "pet.json"
    schema.write_text(json.dumps(Pet.model_json_schema(), indent=1), encoding="utf-8-sig", newline="\r\n")
    command = [tandem.path, "run", model, "--dies", "cpu:1", "-p", "Hi", "--seed", 1, "--json-schema", schema]
    Pet.model_validate_json(run(*command).stdout)
    schema.write_text('{"contains": 1}')
    assert "'contains'" in run(*command, status=1).stderr
