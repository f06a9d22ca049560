#!/usr/bin/env python3
"""Measures the tokens per second that a running `tandem serve` streams to one client and to several.

A round starts its clients together, each with a short prompt of its own. `decode` runs from the round's
first token to its last, as tg does in `tandem bench`; `overall` starts with the requests, so it has the
prompts in it. The key, if one is needed, is taken from TANDEM_API_KEY.
"""

import argparse
import json
import os
import statistics
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from typing import Any, NamedTuple

# Too many for a reply to end early.
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


class Stream(NamedTuple):
    first: float
    last: float
    tokens: int


def request(url: str, body: object = None, timeout: float = 600) -> HTTPResponse:
    """A GET, or a POST of `body` as JSON."""
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("TANDEM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    response: HTTPResponse = opener.open(urllib.request.Request(url, data, headers), timeout=timeout)
    return response


def await_model(url: str, seconds: float) -> dict[str, Any]:
    """The model's entry in /v1/models, once the server has loaded it."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            with request(url + "/v1/models") as response:
                model: dict[str, Any] = json.load(response)["data"][0]
                return model
        except OSError as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code != 503
            if refused or time.monotonic() > deadline:
                sys.exit(f"{url} is not ready: {error}; check --url and TANDEM_API_KEY, or raise --wait")
        time.sleep(0.2)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8080", type=lambda url: url.rstrip("/"))
    parser.add_argument("--wait", type=float, default=300, help="seconds to wait for the model to load")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text}")
    return int(text)


def stream(url: str, prompt: list[int], tokens: int, fields: dict[str, Any]) -> Stream:
    # The chat-free route sends nothing for a token that has no text yet, unless it is asked for timings.
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields
    events = []
    with request(url + "/v1/completions", body | {"stream": True, "token_timings": True}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                events.append((time.perf_counter(), line))
    end = json.loads(events[-1][1].removeprefix(b"data: "))
    if end.get("timings", {}).get("predicted_n") != tokens:
        sys.exit(f"a reply did not reach {tokens} tokens; it ended with {end}")
    # Empty chunks come before it during a long wait.
    first = next(moment for moment, line in events if b'"token_timings":[{' in line)
    return Stream(first, events[-1][0], tokens)


def measure(url: str, prompts: list[list[int]], tokens: int, fields: dict[str, Any]) -> tuple[float, float]:
    """One round's decode and overall rates."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        streams = list(pool.map(lambda prompt: stream(url, prompt, tokens, fields), prompts))
    first, last = min(s.first for s in streams), max(s.last for s in streams)
    total = sum(s.tokens for s in streams)
    return (total - len(streams)) / (last - first), total / (last - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_flags(parser)
    parser.add_argument("--clients", default=[1, 8], type=lambda text: [positive(n) for n in text.split(",")])
    parser.add_argument("--tokens", type=positive, default=128, help="in each reply")
    parser.add_argument("--rounds", type=positive, default=5, help="after one to warm up")
    parser.add_argument("--constrained", action="store_true", help="hold the replies to a JSON Schema")
    options = parser.parse_args()
    fields = {"json_schema": PEOPLE} if options.constrained else {}
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")

    model = await_model(options.url, options.wait)
    meta = model["meta"]
    dies = ", ".join(f"{die['name']} [{die['kind']}]" for die in meta["dies"])
    print(f"{model['id']}: {meta['scheme']} over {dies}; {meta['parallel']} at once")
    print("clients  decode tok/s  (least to most)  overall tok/s")
    for clients in options.clients:
        prompts = [[(1000 + 37 * client) % meta["n_vocab"]] for client in range(clients)]
        rounds = [measure(options.url, prompts, options.tokens, fields) for _ in range(options.rounds + 1)][
            1:
        ]
        decode, overall = zip(*rounds, strict=True)
        spread = f"({min(decode):.1f} to {max(decode):.1f})"
        print(
            f"{clients:7}  {statistics.median(decode):12.1f}  {spread:15}  {statistics.median(overall):13.1f}"
        )


if __name__ == "__main__":
    try:
        main()
    except urllib.error.HTTPError as refusal:
        sys.exit(f"the server answered {refusal.code}: {refusal.read().decode(errors='replace')}")
    except OSError as failure:
        sys.exit(f"the connection failed: {failure}; see the server's log")
