"""Runs programs with a time limit, and explains their failures."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np


def _environment(changes):
    return {k: str(v) for k, v in {**os.environ, **(changes or {})}.items() if v is not None}


def kernel_flags(arguments):
    """The flags that TANDEM_TEST_KERNELS adds to a command line whose dies are GPUs."""
    kernels = os.environ.get("TANDEM_TEST_KERNELS") or "auto"
    pairs = itertools.pairwise(map(str, arguments))
    on_gpus = any(flag == "--dies" and value.startswith(("cuda", "split")) for flag, value in pairs)
    return ["--kernels", kernels] if kernels != "auto" and on_gpus else []


def _heed_signals():
    """A shell's background job and nohup's command inherit these as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def started(*arguments, env=None, **streams):
    """A running program, with pipes for its streams unless others are given. It is killed on leaving."""
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
    command = list(map(str, arguments))
    with subprocess.Popen(command, env=_environment(env), preexec_fn=_heed_signals, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run(*arguments, status=0, timeout=300, input=None, env=None, cwd=None, text=True):
    """Returns the CompletedProcess, having checked that it exited with `status` (None: any, but no signal).

    `env` adds to the environment; a value of None removes that variable. With `text`, the output is decoded
    as UTF-8, and line ends stay as they were written.
    """
    command = [a if isinstance(a, bytes) else str(a) for a in arguments]
    stdin = input.encode() if isinstance(input, str) else input or b""
    result = subprocess.run(
        command, input=stdin, capture_output=True, timeout=timeout, env=_environment(env), cwd=cwd
    )
    errors = result.stderr.decode(errors="replace")
    if result.returncode < 0 or status not in (None, result.returncode):
        shown = shlex.join(map(os.fsdecode, command))
        raise AssertionError(
            f"{shown[:500]}\nended with {result.returncode}, not {status}:\n{errors[-3000:]}"
        )
    if text:
        result.stdout, result.stderr = result.stdout.decode(errors="replace"), errors
    return result


def read_logits(path, tokens):
    return np.fromfile(path, "<f4").reshape(tokens, -1)


class Tandem:
    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, **options):
        """Runs a command; the options are those of `run`."""
        return run(self.path, *arguments, *kernel_flags(arguments), **options)

    def logits(self, model, ids, *flags):
        """One row of logits per id."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "logits"
            self("score", model, "--ids", ",".join(map(str, ids)), "--logits", out, *flags)
            return read_logits(out, len(ids))

    def tokenize(self, model, text):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "text"
            file.write_bytes(text.encode() if isinstance(text, str) else text)
            return json.loads(self("tokenize", model, "-f", file).stdout)
