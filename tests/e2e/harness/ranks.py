"""Several ranks of the program under Open MPI's mpirun, which talk over TCP on loopback."""

import contextlib
import os
import re
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.program import read_logits, run
from harness.server import Server

MPIRUN = [
    *["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:16"],
    *["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"],
    # Told that it has too few processors, it would otherwise give one up in each call.
    *["--mca", "mpi_yield_when_idle", "0"],
]


def launch(*ranks: Sequence[object]) -> list[object]:
    """The command line that starts each of these as one rank."""
    return [*MPIRUN, *[word for rank in ranks for word in (":", "-n", 1, *rank)][1:]]


def logits(ids: Sequence[int], *ranks: Sequence[object]) -> tuple[np.ndarray, str]:
    """Of ranks whose commands are `score`, with their log."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "logits"
        done = run(*launch(*[[*rank, "--ids", ",".join(map(str, ids)), "--logits", out] for rank in ranks]))
        return read_logits(out, len(ids)), done.stderr


def pids_of(launcher: int) -> list[int]:
    """By rank."""
    found = {}
    for file in Path(f"/proc/{launcher}/task").glob("*/children"):
        for pid in map(int, file.read_text().split()):
            rank = re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())
            assert rank
            found[int(rank[1])] = pid
    return [found[rank] for rank in range(len(found))]


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening_ports(pid: int) -> list[int]:
    sockets = set()
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # A connection has just been closed.
            sockets.add(os.readlink(file))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


class RankServer(Server):
    """`process` is the launcher."""

    def __init__(self, ranks: int, program: Path, *arguments: object) -> None:
        super().__init__(program, *arguments, prefix=[*MPIRUN, "-n", str(ranks)])
        self.pids = pids_of(self.process.pid)

    def __exit__(self, *exception: object) -> None:
        """Unless the job has ended, this checks that SIGTERM for rank 0 ends all well."""
        try:
            if self.process.poll() is None and exception[0] is None:
                os.kill(self.pids[0], signal.SIGTERM)
                assert self.process.wait(120) == 0, self.log()[-3000:]
        finally:
            self.process.terminate()
            self.process.wait(120)
            self._folder.cleanup()
