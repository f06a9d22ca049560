"""Checks that a K80 build will load under driver 470, and that its decode kernels are short enough.

The matvec marks each slab that it multiplies with `pmevent.mask`, which becomes NOP.TRIG. The low byte is the
weight type's id, and the high byte the number of inputs that share the slab.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sass import Instruction, Kernel, ObjectFile, objects_of, read_object

ROOT = Path(__file__).resolve().parents[2]
ARCHITECTURE = "sm_37"
SLAB_WEIGHTS = 128  # Of one lane.
LIMITS = {"Q3_K": 2.6, "Q4_K": 3.0} | dict.fromkeys(
    ["Q5_K", "Q6_K", "Q8_0", "IQ3_XXS", "IQ3_S", "IQ4_XS"], 5.0
)

# Kernels of any other file count as decode kernels.
NOT_DECODE = {"tiles.cu", "repack.cu", "panels.cu"}

# What the runtime gained from 11.5 to 11.8. Later calls do not link against these toolkits at all.
TOO_NEW = {
    "cudaArrayGetMemoryRequirements",
    "cudaCreateTextureObject_v2",
    "cudaGetTextureObjectTextureDesc_v2",
    "cudaGraphNodeGetEnabled",
    "cudaGraphNodeSetEnabled",
    "cudaLaunchKernelExC",
    "cudaMipmappedArrayGetMemoryRequirements",
    "cudaOccupancyMaxActiveClusters",
    "cudaOccupancyMaxPotentialClusterSize",
}
LOADED_AT_RUN_TIME = re.compile(r"(cu|cublas|nccl|nvml)[A-Z]\w*")


@dataclass
class Loop:
    kernel: str
    type: str
    inputs: int
    weights: int
    code: list[Instruction]

    @property
    def per_weight(self) -> float:
        return len(self.code) / self.weights


def type_names() -> dict[int, str]:
    header = (ROOT / "kernels" / "base" / "dtype.h").read_text()
    return {int(number): name for name, number in re.findall(r"^  k(\w+) = (\d+),$", header, re.MULTILINE)}


def is_marker(instruction: Instruction) -> bool:
    return instruction.opcode == "NOP.TRIG"


def jumps_back(instruction: Instruction) -> bool:
    return instruction.name == "BRA" and instruction.number < instruction.address


def loop_around(marker: Instruction, code: list[Instruction]) -> list[Instruction]:
    """The innermost loop, with any of its parts that were placed after it. Empty if there is none."""
    jumps = list(filter(jumps_back, code))
    starts = [jump.number for jump in jumps if jump.number <= marker.address < jump.address]
    if not starts:
        return []
    start, end = max(starts), marker.address
    for jump in jumps:
        if start <= jump.number <= end:
            end = max(end, jump.address)
    return [instruction for instruction in code if start <= instruction.address <= end]


def loops_of(kernel: Kernel) -> Iterator[Loop]:
    seen: set[Instruction] = set()
    for marker in filter(is_marker, kernel.code):
        if marker not in seen:
            code = loop_around(marker, kernel.code)
            markers = [other for other in code if other.operands == marker.operands and is_marker(other)]
            seen.update(markers)
            inputs, type_id = divmod(marker.number, 256)
            name = type_names().get(type_id, f"type {type_id}")
            yield Loop(kernel.name, name, inputs, SLAB_WEIGHTS * max(len(markers), 1), code)


def loop_faults(loop: Loop) -> Iterator[str]:
    where = f"{loop.kernel}: the {loop.type} loop"
    names = Counter(instruction.name for instruction in loop.code)
    if names["FFMA"] < loop.weights * loop.inputs:
        yield f"{where} has too few multiply-adds for its markers; put one in the loop for each slab"
    if names["CAL"] or names["JCAL"]:
        yield f"{where} calls a subroutine, which hides its length"
    if any(i.name in ("FFMA", "FMUL") and ".FTZ" in i.opcode for i in loop.code):
        yield f"{where} flushes denormals, so its codes read as zero"
    if loop.inputs == 1 and loop.per_weight > LIMITS.get(loop.type, float("inf")):
        yield f"{where} takes {loop.per_weight:.3f} instructions per weight, over {LIMITS[loop.type]}"


def kernel_faults(kernel: Kernel, decodes: bool) -> Iterator[str]:
    if decodes and kernel.local_bytes:
        yield f"{kernel.name} spills: it keeps {kernel.local_bytes} bytes in local memory"
    # Codes are also unpacked as denormals outside the marked loops. Intrinsics bring only a few of these.
    flushing = [".FTZ" in i.opcode for i in kernel.code if i.name == "FFMA"]
    if 2 * sum(flushing) > len(flushing):
        yield f"{kernel.name} was compiled with flush-to-zero; remove -ftz and --use_fast_math"


def object_faults(file: ObjectFile) -> Iterator[str]:
    if len(file.kernels) < file.registered_kernels:
        yield f"only {len(file.kernels)} of {file.registered_kernels} kernels have {ARCHITECTURE} code"
    if file.has_ptx:
        yield "holds PTX, which driver 470 is too old to compile; build for 37-real"
    for symbol in file.undefined:
        if re.sub(r"_pt(sz|ds)$", "", symbol) in TOO_NEW:
            yield f"calls {symbol}, which is newer than CUDA 11.4"
        elif LOADED_AT_RUN_TIME.fullmatch(symbol):
            yield f"refers to {symbol}; look it up at run time, since the machine's library may lack it"
    for kernel in file.kernels:
        yield from kernel_faults(kernel, decodes=file.name not in NOT_DECODE)


def as_json(loops: list[Loop], kernels: list[Kernel]) -> str:
    report = {
        "architecture": ARCHITECTURE,
        "loops": [
            {
                "kernel": loop.kernel,
                "type": loop.type,
                "inputs": loop.inputs,
                "instructions_per_weight": loop.per_weight,
                "weights": loop.weights,
                "instructions": Counter(instruction.name for instruction in loop.code),
            }
            for loop in loops
        ],
        "kernels": [
            {
                "name": k.name,
                "instructions": len(k.code),
                "registers": k.registers,
                "local_bytes": k.local_bytes,
            }
            for k in kernels
        ],
    }
    return json.dumps(report, indent=1) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=Path, required=True, help="a CUDA 11 toolkit")
    parser.add_argument("--json", type=Path, help="where to write the counts")
    parser.add_argument("paths", nargs="+", type=Path, help="a build folder, or object files")
    options = parser.parse_args()

    files = [read_object(path, options.cuda, ARCHITECTURE) for path in objects_of(options.paths)]
    kernels = [kernel for file in files for kernel in file.kernels]
    loops = sorted((loop for k in kernels for loop in loops_of(k)), key=lambda loop: (loop.inputs, loop.type))

    faults = [f"{file.name}: {fault}" for file in files for fault in object_faults(file)]
    faults += [fault for loop in loops for fault in loop_faults(loop)]
    marked = {loop.type for loop in loops if loop.inputs == 1}
    faults += [f"no kernel has a marked {name} loop" for name in LIMITS if name not in marked]

    print(f"{len(kernels)} kernels in {len(files)} object files. Instructions per weight:")
    for loop in loops:
        limit = f"at most {LIMITS[loop.type]}" if loop.inputs == 1 and loop.type in LIMITS else ""
        print(f"  {loop.type:8} x{loop.inputs:<2} {loop.per_weight:6.3f}  {limit:12} {loop.kernel}")
    if options.json:
        options.json.write_text(as_json(loops, kernels))
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
