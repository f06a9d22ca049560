"""Reads the cost model's instruction counts from the sm_37 machine code, and writes them as a C++ header.

A loop is known by an instruction that each of its turns needs so many times. A kernel with other loops than
those named here is refused, since the model's formula for it no longer holds.
"""

import argparse
import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from machine_code import ARCHITECTURE, ROOT, SLAB_WEIGHTS, is_marker, jumps_back, loops_of, type_names
from sass import Instruction, Kernel, read_object

HEADER = ROOT / "kernels" / "cuda" / "kepler_counts.h"
COMMAND = "tools/count_instructions.sh"
REMEDY = "bring tools/checks/counts.py and kernels/cuda/workload.cc in line with the kernel"
CACHE = "FloatCache<__half>"  # The default one stands for all.
TEXT = """\
// Written by {command}; do not edit. Instructions of a warp, in CUDA 11.8's sm_37 code.
// A count leaves out the loops within, and takes both sides of every branch.
#pragma once

#include "kernels/base/dtype.h"

namespace tandem::cuda {{

// clang-format off
struct TypeCounts {{
  DType type;
  int multiply[3];  // A slab in the matvec's loop, for one, two and four rows.
  int expand;       // A slab to floats, for cuBLAS.
  int tile_slab;    // The unpacking of a slab, in a product by tiles.
  int tile_rest;    // What that kernel does outside its hot loop, for each tile.
}};
inline constexpr TypeCounts kTypeCounts[] = {{
{types}
}};

struct AttendCounts {{
  int dims;  // Of a lane.
  int keys;  // Four keys for eight queries.
  int warp;  // The rest.
}};
inline constexpr AttendCounts kAttendCounts[] = {{
{attend}
}};

{constants}
// clang-format on

}}  // namespace tandem::cuda
"""


def find(kernels: list[Kernel], name: str) -> Kernel:
    """Spaces and underscores do not matter, so Q3_K finds Q3K. A * stands for any word."""
    pattern = re.escape(re.sub("[ _]", "", name)).replace(r"\*", r"\w+")
    found = [kernel for kernel in kernels if re.fullmatch(pattern, re.sub("[ _]", "", kernel.name))]
    if len(found) != 1:
        raise SystemExit(f"error: {len(found)} kernels are named {name}; {REMEDY}")
    return found[0]


def number_of(name: str, code: list[Instruction]) -> int:
    return sum(instruction.name == name for instruction in code)


def split_at_loops(kernel: Kernel) -> list[list[Instruction]]:
    """Each loop's own instructions, without those of the loops within; and last, those of no loop."""
    ends = {jump.number: jump.address for jump in kernel.code if jumps_back(jump)}
    parts, rest = [], kernel.code
    for start, end in sorted(ends.items(), key=lambda loop: loop[1] - loop[0]):
        parts.append([instruction for instruction in rest if start <= instruction.address <= end])
        rest = [instruction for instruction in rest if not start <= instruction.address <= end]
    return [*parts, rest]


def lengths(kernel: Kernel, *turns: tuple[str, int]) -> list[int]:
    """The length of a loop for each of `turns`, and then of the rest.

    A turn is an instruction's name and its least number. Twice as many would mean an unrolled loop.
    """
    *loops, rest = split_at_loops(kernel)
    if len(loops) != len(turns):
        raise SystemExit(f"error: {kernel.name} has {len(loops)} loops, not {len(turns)}; {REMEDY}")
    found = []
    for name, least in turns:
        numbers = [number_of(name, loop) for loop in loops]
        fitting = [index for index, number in enumerate(numbers) if least <= number < 2 * least]
        if len(fitting) != 1:
            raise SystemExit(
                f"error: one loop of {kernel.name} should have {least} to {2 * least - 1} {name}, but they "
                f"have {numbers}; keep it from being unrolled, or {REMEDY}"
            )
        found.append(len(loops.pop(fitting[0])))
    return [*found, len(rest)]


def float_type(loop: list[Instruction]) -> str:
    if any(instruction.name == "LD" and ".128" in instruction.opcode for instruction in loop):
        return "F32"
    return "F16" if any(instruction.opcode == "F2F.F32.F16" for instruction in loop) else "BF16"


def slab_lengths(kernels: list[Kernel], rows: int) -> list[tuple[str, int]]:
    """Packed types mark their loops. Those of the float types take a quarter of a slab in a turn."""
    matvec = find(kernels, f"matvec::Kernel<{rows}, false>")
    found = [(loop.type, round(loop.per_weight * SLAB_WEIGHTS)) for loop in loops_of(matvec)]
    for loop in split_at_loops(matvec)[:-1]:
        if 4 * number_of("FFMA", loop) == rows * SLAB_WEIGHTS and not any(map(is_marker, loop)):
            found.append((float_type(loop), 4 * len(loop)))
    return found


def tile_lengths(kernel: Kernel) -> list[int]:
    """The hot loop unpacks two slabs in eight turns, each of which takes 34 instructions for a token."""
    hot = max(split_at_loops(kernel), key=lambda loop: number_of("FFMA", loop))
    if not 16 * 32 <= number_of("FFMA", hot) <= 16 * 32 + 2 * SLAB_WEIGHTS:
        raise SystemExit(f"error: the hot loop of {kernel.name} is not as it was; {REMEDY}")
    return [(len(hot) - 16 * 34) // 2, (len(kernel.code) - len(hot)) // 2]


def type_rows(kernels: list[Kernel]) -> dict[str, list[object]]:
    slabs = [slab for rows in (1, 2, 4) for slab in slab_lengths(kernels, rows)]
    rows: dict[str, list[object]] = {}
    for name in type_names().values():
        multiply = [length for type_name, length in slabs if type_name == name]
        if len(multiply) != 3:
            raise SystemExit(f"error: the three matvecs have {len(multiply)} loops for {name}; {REMEDY}")
        rows[f"DType::k{name}"] = [
            "{" + ", ".join(map(str, multiply)) + "}",
            *lengths(find(kernels, f"Expand<*<{name}>, false>")),
            *tile_lengths(find(kernels, f"tiles::Multiply<*<{name}>, FloatUnit>")),
        ]
    return rows


def attend_rows(kernels: list[Kernel]) -> dict[str, list[int]]:
    """Each of 8 queries and 4 keys takes a multiply-add for its score and one for its value."""
    return {
        str(dims): lengths(
            find(kernels, f"attention::AttendInFloats<{CACHE}, {32 * dims}>"), ("FFMA", 8 * 4 * 2 * dims)
        )
        for dims in (2, 4, 8)
    }


def constants(kernels: list[Kernel]) -> dict[str, int]:
    # A token passes three times over a lane's 32 floats of state. The other loop saves the history.
    token, chunk, _, _ = lengths(find(kernels, "delta::Recur"), ("FFMA", 3 * 32), ("BAR", 2), ("ST", 1))
    return {
        "kPrepareHead": sum(lengths(find(kernels, f"attention::Prepare<{CACHE}, 256>"))),
        # With one turn, of eight splits.
        "kJoinWarp": sum(lengths(find(kernels, "attention::Join"), ("MUFU", 8))),
        "kDeltaDecodeWarp": sum(lengths(find(kernels, "delta::Decode"))),
        "kDeltaConvolve": len(find(kernels, "delta::Convolve").code),
        "kDeltaChunk": chunk,
        "kDeltaToken": token,
    }


def table(rows: Mapping[str, Sequence[object]]) -> str:
    return "\n".join(f"    {{{key}, {', '.join(map(str, counts))}}}," for key, counts in rows.items())


def header_text(kernels: list[Kernel]) -> str:
    lines = [f"inline constexpr int {name} = {count};" for name, count in constants(kernels).items()]
    types, attend = table(type_rows(kernels)), table(attend_rows(kernels))
    return TEXT.format(command=COMMAND, types=types, attend=attend, constants="\n".join(lines))


def update(header: Path, text: str, *, only_check: bool) -> None:
    """Prints the lines that change."""
    old = header.read_text() if header.exists() else ""
    if text == old:
        print(f"{header.name} is up to date")
        return
    sys.stdout.writelines(
        difflib.unified_diff(old.splitlines(True), text.splitlines(True), "old", "new", n=0)
    )
    if only_check:
        raise SystemExit(f"error: {header.name} is stale; run {COMMAND} and commit that file")
    header.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=Path, required=True, help="the CUDA 11.8 toolkit")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the header is stale")
    parser.add_argument("library", type=Path, help="a K80 build's libtandem_cuda.a")
    options = parser.parse_args()
    kernels = read_object(options.library, options.cuda, ARCHITECTURE).kernels
    update(HEADER, header_text(kernels), only_check=options.check)


if __name__ == "__main__":
    main()
