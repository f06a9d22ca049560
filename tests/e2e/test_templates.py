"""`tandem tokenize --chat` against Python's Jinja2, set up as Transformers sets it up."""

import copy
import datetime
import json
import re

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest
import transformers

from harness import hugging_face

TOKENS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}  # Those of the tiny models.


class Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and writes it unchanged."""

    tags = {"generation"}

    def parse(self, parser):
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_write"), [], [], body).set_lineno(line)

    def _write(self, caller):
        return caller()


class Refusal(Exception):
    pass


def refuse(message):
    raise Refusal(message)


def to_json(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def jinja2_prompt(source, request):
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    messages = copy.deepcopy(request["messages"])
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return environment.from_string(source).render(
        messages=messages,
        tools=request.get("tools"),
        documents=None,
        add_generation_prompt=request.get("add_generation_prompt", True),
        **TOKENS,
        **request.get("chat_template_kwargs", {}),
    )


@pytest.fixture
def render(tandem, tiny_model, tmp_path):
    def run(source, request, encoding="utf-8", **options):
        (tmp_path / "template").write_bytes(source.encode(encoding))
        (tmp_path / "request").write_bytes(json.dumps(request, ensure_ascii=False).encode(encoding))
        flags = ["--chat", tmp_path / "request", "--chat-template", tmp_path / "template"]
        return tandem("tokenize", tiny_model("qwen3"), *flags, **options)

    return run


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {
        "id": "a1b2c3d4e",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }


PROPERTIES = {
    "city": {"type": "string", "description": "A name, like \"Zürich\" or <東京> & 'so' on"},
    "days": {"type": "array", "items": {"type": "integer", "minimum": 0.5}},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": None},
}
WEATHER = {
    "name": "weather",
    "description": "The forecast.\nIt may be wrong.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": WEATHER}]
ASK = say("user", " Will it rain in Zürich? ☔\u3000\n")
CALLS = [
    call("weather", city="Zürich", days=[1, 2], more={"x": 1e-7, "y": None}),
    call("weather", exact=True),
]
CHATS = {
    "one question": {"messages": [ASK]},
    "system": {"messages": [say("system", "Be brief."), ASK]},
    "no thinking": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "thinking": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": True}},
    "earlier thinking": {"messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nYes."), ASK]},
    "finished": {
        "messages": [ASK, say("assistant", "Yes.", reasoning_content="Hm.")],
        "add_generation_prompt": False,
    },
    "tools": {"messages": [say("system", "Be brief."), ASK], "tools": TOOLS},
    "one call": {
        "messages": [ASK, say("assistant", "", tool_calls=CALLS[:1]), say("tool", '{"rain": true}')],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [
            ASK,
            say("assistant", "Wait.", tool_calls=CALLS),
            say("tool", "wet"),
            say("tool", "dry"),
        ],
        "tools": TOOLS,
    },
}


def check_chats(render, source):
    for title, request in CHATS.items():
        try:
            expected = jinja2_prompt(source, request)
        except Refusal:
            assert "refuses this chat" in render(source, request, status=1).stderr, title
        else:
            if any("tool_calls" in m for m in request["messages"]) and "tool_calls" not in source:
                assert "'messages[1].tool_calls[0]' must" in render(source, request, status=1).stderr, title
            else:
                assert render(source, request).stdout == expected, title


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3-0.6B",
        "Qwen/Qwen3.5-0.8B",
        "meta-llama/Llama-3.2-1B-Instruct",
    ],
)
def test_a_real_template_renders_byte_for_byte(render, real_model, name):
    folder = real_model(name, weights=False, optional="SmolLM2" not in name)
    if (folder / "chat_template.jinja").exists():
        source = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    else:
        source = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    check_chats(render, source)


TRL = [
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "qwen3_5_think",
    "qwen3_5_nothink",
    "llama3",
    "llama3_1",
    "llama3_2",
]


@pytest.mark.parametrize("name", [*TRL, "qwen3_coder_next", "mistral_v2", "mistral_medium_3_5", "gemma4_v10"])
def test_a_template_that_trl_ships_renders_byte_for_byte(render, trl_templates, name):
    check_chats(render, (trl_templates / f"{name}.jinja").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "gemma4_v2", "gemma4_v10", "gptoss", "muse_glimmer", "muse_glimmer_v2"]
)
def test_a_template_that_spells_schemas_out_renders_byte_for_byte(render, trl_templates, name):
    source = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    properties = PROPERTIES | {
        "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
        "Any": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "one": {"oneOf": [{"type": "string", "description": "A", "default": "a"}, {"type": "number"}]},
        "both": {"type": ["integer", "null"], "default": 1.5},
        "rows": {"type": "array", "items": WEATHER["parameters"], "nullable": True},
        "box": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
        "map": {"type": "object", "additionalProperties": {"type": "string"}},
    }
    tools = [
        {
            "type": "function",
            "function": WEATHER | {"parameters": {"type": "object", "properties": properties}},
        }
    ]
    messages = [say("system", "Be brief."), ASK, say("assistant", "Yes."), ASK]
    if name != "gemma3":
        messages += [
            say("assistant", "", tool_calls=CALLS[:1]),
            say("tool", '"é"', tool_call_id=CALLS[0]["id"]),
        ]
    request = {"messages": messages, "tools": tools}
    assert render(source, request).stdout == jinja2_prompt(source, request)


@pytest.mark.parametrize("name", [*TRL, "smollm2", "gemma", "gemma3", "gptoss", "muse_glimmer", "phi3"])
def test_every_message_reaches_the_prompt_or_is_named(render, trl_templates, name):
    source = (trl_templates / f"{name}.jinja").read_text(encoding="utf-8")
    for roles in [
        ["developer", "User", "AI", "developer", "human"],
        ["system", "system", "user", "assistant", "user", "system"],
    ]:
        prompt = render(source, {"messages": [say(role, f"text {i}") for i, role in enumerate(roles)]}).stdout
        assert re.findall(r"text (\d)", prompt) == [str(i) for i in range(len(roles))]

    result = render(source, {"messages": [ASK, say("assistant", "Yes."), say("critic", "No.")]}, status=None)
    assert "No." in result.stdout or "'messages[2]'" in result.stderr

    reply = say("assistant", "Wait.", function_call=call("weather", city="Oslo")["function"])
    result = render(source, {"messages": [ASK, reply, say("function", "wet")]}, status=None)
    if "tool_calls" in source:
        assert re.search("Wait.*Oslo.*wet", result.stdout, re.DOTALL)
    else:
        assert re.search(r"'messages\[[12]\]", result.stderr)


def test_the_template_for_tools_is_used_and_survives_conversion(tandem, tmp_path):
    folder = hugging_face.write(tmp_path / "model", "qwen3")
    plain, for_tools = (
        "plain {{ messages[0].content }}",
        "{{ tools | length }} tool {{ messages[0].content }}",
    )

    def check():
        tandem("convert", folder, tmp_path / "model.gguf", "--type", "F32")
        for model in [folder, tmp_path / "model.gguf"]:
            for tools, expected in [(None, "plain Hi"), (TOOLS, "1 tool Hi")]:
                request = json.dumps({"messages": [say("user", "Hi")], "tools": tools})
                assert tandem("tokenize", model, "--chat", "-", input=request).stdout == expected
        (tmp_path / "model.gguf").unlink()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": plain, "tool_use": for_tools}
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    assert not list(folder.rglob("*.jinja"))
    check()
    tokenizer.save_pretrained(folder)
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_bytes())
    check()


VARIABLES = {
    "s": " héllo Wörld 😀\u3000",
    "rows": [{"n": 2, "tag": "b", "items": [7]}, {"n": 1, "tag": "A"}, {"n": 3, "tag": "a", "on": None}],
    "d": {"z": 1.5, "a": [True, None, "it's"], "é": {}, "q": '"\\\n\t\x01\x7f\u200b\xa0'},
}
REQUEST = {"messages": [say("user", "")], "chat_template_kwargs": VARIABLES}

# One expression per line.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, true + 1
1.0, 1e15, 1e16, 0.0001, 0.00001, 0.1 + 0.2, -0.0, 1_000, 2.5E+3, 123456789.125
'a' ~ 1 ~ none ~ nothing, 'a' "b" + 'c', 'ab' * 2, 2 * [1], [1] + [2], (1,) + (), 'a' * -1
'\n\t\\\'\x41\u00e9\U0001F600\101', "}}", '%}'
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, 'a' < 'B', [1, 2] < [1, 3], (1,) == [1]
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}
'll' in s, 'z' in d, 2 not in [1], 1 in nothing, not 1 in [1], 2 >= 2, 1 != 1
0 or 'x', 1 and [], none or 0, not '', 1 if 0 else 2 if 0 else 3, (1 if 0) is defined
s[1], s[-2], s[2:5], s[::-1], s[-3:], s[:99], s[5:2], s[8:1:-2], s[99] is defined, s[none:2], s | length
rows[0].n, rows.1.tag, rows[0]['items'], rows[0].items is callable, rows[-1].on, rows[1:] | length
d, [d.q, 'a"b\'c'], {'k': {'k': (1, 2)}}, {1: 2, 1: 3}, d.nope is undefined, none.x is defined
d | tojson, d | tojson(indent=2), s | tojson(ensure_ascii=true), [[], {}] | tojson(indent='\t')
d | tojson(sort_keys=true, separators=(',', ':')), {1: 2, none: (3,)} | tojson
d.get('z'), d.get('y'), d.get('y', 3), d.keys() | list, d.values() | list, d.items() | first
s.strip(), s.lstrip(), s.rstrip('😀\u3000'), s.upper(), s.lower(), s.title(), 'aB c'.capitalize()
s.split(), s.split('l'), s.split('l', 1), s.split(none, 1), s.rsplit('l', 1), s.rsplit(none, 1)
''.split(','), ' '.split(), 'aaa'.rsplit('aa')
'a\nb\r\n\nc'.splitlines(), 'a\nb'.splitlines(true), s.partition('l'), s.rpartition('l'), s.rpartition('?')
s.startswith(' h'), s.endswith(('x', '\u3000')), s.removeprefix(' h'), s.removesuffix('x'), '-'.join('abc')
s.find('l'), s.find('l', 5), s.rfind('l'), s.find('?'), s.index('W'), s.count('l'), [1, 2, 1].count(1)
s.replace('l', 'L'), s.replace('l', '', 2), 'ab'.replace('', '-'), 12 | replace(1, 3), [5, 6].index(6)
'12'.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'a1'.islower(), 'É'.isupper(), ''.isdigit()
'%s %d%% %5.2f %-3s| %03d %r %x' % ('a', 2.9, 3.14159, 'é', 7, 'q', 255), '%(z)s' % d, '%s-%s' | format(1, 2)
'{} {}'.format(1, 'a'), '{1}{0}{{}}'.format(1, 2), '{k}'.format(k=[1])
s | trim, 'xax' | trim('x'), "it's a-b" | title, s | capitalize, none | string, none | upper, s | wordcount
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'one two three four' | truncate(9, leeway=0)
('<a href="x">&\'' | e) ~ '', ('<' | safe) ~ ''
'12' | int, ' 1.9' | int, 'x' | int, 'x' | int(5), 'ff' | int(base=16), -2.7 | int, '1.5' | float
none | float
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 1250 | round(-2), 3 | round, -3 | abs, -1.5 | abs
nothing | default('x'), none | default('x'), '' | d('x', true), nothing | default, nothing | length
rows | map(attribute='n') | sum, rows | sum('n', 10), rows | join(', ', 'tag'), [1, none] | join
rows | selectattr('n', 'gt', 1) | rejectattr('tag', 'equalto', 'a') | list, rows | selectattr('on') | list
[0, 1, 2] | select | list, range(9) | reject('odd') | select('in', [2, 3, 4]) | list, none | select | list
['a '] | map('trim') | map('replace', 'a', 'b') | list, rows | map(attribute='on', default=5) | list
1 if [] | select else 0, rows | map(attribute='tag') | unique | list, range(5) | batch(2, 0) | list
rows | sort(attribute='tag') | join('', 'n'), ['b', 'A', 'a'] | sort(true), ['b', 'C'] | sort(false, true)
d | dictsort | first, {'a': 2, 'b': 1} | dictsort(by='value'), d | items | list | last, nothing | items | list
rows | sort(attribute='missing') | join('', 'n'), 'abcabc'.rfind('b', 1, 4), 'abc'.rfind('')
[2, 1, 3] | min, rows | max(attribute='n'), [] | first is defined, s | last, s | reverse, d | reverse | list
range(3) | list, range(1, 8, 3) | list, range(3, 0, -1) | list, dict(a=1), dict([(1, 2)], **{'b': 3})
s is string, d is mapping, s is iterable, d is sequence, 1 is iterable, none is none, nothing is iterable
true is number, true is integer, 1.0 is float, 0 is false, false is boolean, 6 is divisibleby 3, 1 is not even
1 is sameas true, 'a' is lower, 'a' is upper, 1 is le(1), 1 is ne 1, range is callable
strftime_now('%Y') | length, strftime_now('%%'), bos_token, eos_token
""".strip().split("\n")

STATEMENTS = [
    "  {% if 1 %}\n  a\n  {% endif %}\n  {{ 1 }}\n  {# note #}\nb {% if 1 %} c {% endif %}\n\n",
    "a \n {%- if 1 -%} \n b {{- 1 -}} \n c {#- x -#} d\n  {%+ endif +%}\ne{{+ 1 }}",
    "a\r\nb\rc{{ '\r\n' }} { } {a} }} %} {#-#}  {##}\n.",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\n {%- raw -%} b {%- endraw -%} c",
    "{% for x in [0, 1, 2] %}{% if x == 0 %}a{% elif x == 1 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for x in 'abc' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last,"
    " loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2)] }}{% endfor %}",
    "{% for k, (a, b) in {'x': (1, 2), 'y': (3, 4)}.items() if a > 1 %}{{ k, b, loop.first }}{% endfor %}",
    "{% for x in nothing %}a{% else %}b{% endfor %}{% for x in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% for a in range(4) %}{% if a == 1 %}{% continue %}{% endif %}{% for b in range(4) %}"
    "{% if b > a %}{% break %}{% endif %}{{ b }}{% endfor %}/{{ loop.index }} {% endfor %}",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}"
    "{% if 1 %}{% set x, y = 5, 6 %}{% endif %}{{ x, y }}",
    "{% set n = namespace({'a': 1}, b=0) %}{% for i in [1, 2] %}{% set n.b = n.b + i %}{% endfor %}"
    "{{ n.a, n.b }}",
    "{% set a %} x {{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}{{ a, b }}"
    "{% filter replace('z', 'Z') | trim %} z {% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, late }}{% endmacro %}{% set late = 9 %}"
    "{{ f(1) }}{{ f(1, c=2) | length }}{{ f(*[1, 2]) }}{% for late in [0] %}{{ f(b=0) }}{% endfor %}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(30) }}",
    "{% macro f() %}{{ varargs, kwargs }}{% endmacro %}{{ f(1, a=2) }}",
    "{% macro f(a) %}<{{ caller(a) }}>{% endmacro %}{% call(x) f(3) %}{{ x + 1 }}{% endcall %}",
    "{% generation %}\n{% set x = 1 %}a{{ x }}{% endgeneration %}\n{{ x }}.",
]


@pytest.mark.parametrize("source", ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS)
def test_the_language_matches_jinja2(render, source):
    assert render(source, REQUEST).stdout == jinja2_prompt(source, REQUEST)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_render_alike(render, encoding):
    source = "{% for m in messages %}\r\n«{{ m.content | trim }}»\r\n{% endfor %}\r\n"
    assert render(source, {"messages": [ASK]}, encoding).stdout == "«Will it rain in Zürich? ☔»\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_without_its_byte_order_mark_is_refused_by_name(render, encoding):
    errors = render("{{ messages }}", {"messages": [ASK]}, encoding, status=1).stderr
    assert re.search("request.*line 1 is not UTF-8.*needs a byte-order mark", errors)
