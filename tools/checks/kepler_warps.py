"""Follows the branches of a launch of sm_37 machine code, and counts the instructions that its warps issue.

It knows the instructions that steer the matvec, and refuses any other. Products steer nothing, so they are
counted and not computed. Global memory is not kept: a wide load gets random floats, as from a router; a poll
gets what the thread last posted, as from a die that answers at once; any other load gets zeros.
"""

import copy
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sass import Instruction, Kernel

Lanes = NDArray[Any]  # A row of 32 for each warp. Words are held unsigned, in 64 bits.

WARP = 32
WORD = 0xFFFFFFFF
PARAMETERS_AT = 0x140  # In the constant bank.
SIZES_AT = {"threads": 0x28, "blocks": 0x34}
MOST_STEPS = 2_000_000
READ_AS_ZERO = ("SR_CTAID.Y", "SR_CTAID.Z", "SR_GLOBALTIMER")
UNCOMPUTED = {"FFMA", "FMUL32I", "F2F", "RRO", "NOP", "TEXDEPBAR", "CCTL", "P2R", "ATOM"}
COMPARISONS = {name.upper(): getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]}
LOGIC: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "PASS_B": lambda _, b: b,
}


@dataclass
class Launch:
    blocks: int
    threads: int
    shared_bytes: int  # Besides the kernel's own.
    parameters: bytes


def signed(words: Lanes) -> Lanes:
    return np.asarray(words).astype(np.int32).astype(np.int64)


def as_float(words: Lanes) -> Lanes:
    return np.asarray(words).astype(np.uint32).view(np.float32)


def as_words(floats: Lanes) -> Lanes:
    return np.asarray(floats, np.float32).view(np.uint32).astype(np.int64)


class Warps:
    """Warps of any blocks that have taken the same branches so far."""

    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        block, thread = np.divmod(np.arange(launch.blocks * launch.threads).reshape(-1, WARP), launch.threads)
        self.state: dict[str, Lanes] = {"SR_CTAID.X": block, "SR_TID.X": thread}
        self.active: Lanes = np.ones(block.shape, bool)
        self.stack: list[tuple[str, int, Lanes]] = []  # Who waits to go on from where: SSY, PBK or BRA.
        self.at = 0
        self.shared = np.zeros((launch.blocks, kernel.shared_bytes + launch.shared_bytes), np.uint8)
        constants = bytearray(PARAMETERS_AT) + launch.parameters + bytearray(16)
        for name, at in SIZES_AT.items():
            constants[at : at + 4] = getattr(launch, name).to_bytes(4, "little")
        self.constants = np.frombuffer(constants, np.uint8)
        self.banks = {"c[0x0]": self.constants.view("<u4"), "c[0x2]": np.array(kernel.literals)}
        self.random = np.random.default_rng(1)

    def only(self, chosen: Lanes) -> "Warps":
        part = copy.copy(self)
        part.state = {name: values[chosen] for name, values in self.state.items()}
        part.active = self.active[chosen]
        part.stack = [(kind, at, lanes[chosen]) for kind, at, lanes in self.stack]
        return part

    def get(self, name: str) -> Lanes:
        if name in self.state:
            return self.state[name]
        if name[0] in "-~!" and not name[1].isdigit():
            plain = self.get(name[1:])
            return {"-": -plain, "~": plain ^ WORD, "!": plain ^ 1}[name[0]]
        if name.startswith("c["):
            value = self.banks[name[:6]][int(name[name.rindex("[") + 1 : -1], 16) // 4]
        elif name.startswith("SR_") and not name.startswith(READ_AS_ZERO):
            raise SystemExit(f"cannot read {name}; add it to kepler_warps.py")
        else:
            value = int(name, 16) if "0x" in name else name == "PT"  # Unset registers are 0.
        return np.full(self.active.shape, int(value) & WORD)

    def get_float(self, name: str) -> Lanes:
        if re.match(r"[-+]?(\d|INF|QNAN)", name):
            return np.full(self.active.shape, float(name.replace("QNAN", "nan")), np.float32)
        value = as_float(self.get(name.strip("-|")))
        return (abs(value) if "|" in name else value) * np.float32(-1 if name[0] == "-" else 1)

    def put(self, name: str, values: Lanes, lanes: Lanes) -> None:
        if name not in ("RZ", "PT"):
            self.state[name] = np.where(lanes, values if name == "CC" else values & WORD, self.get(name))

    def leave(self, lanes: Lanes, until: str | None) -> None:
        """These lanes rest until the innermost entry of that kind is taken up; for ever, if none is named."""
        self.active = self.active & ~lanes
        for depth, (kind, at, waiting) in reversed(list(enumerate(self.stack))):
            if kind == until:
                return
            self.stack[depth] = kind, at, waiting & ~lanes

    def move(self, name: str, flags: list[str], operands: list[str], lanes: Lanes) -> None:
        register, address = operands[::-1] if name.startswith("ST") else operands
        size = next(
            (size for flag, size in [("U8", 1), ("U16", 2), ("64", 8), ("128", 16)] if flag in flags), 4
        )
        width, shape = min(size, 4), self.active.shape
        terms = address[address.rindex("[") + 1 : -1].split("+")
        start = np.where(lanes, sum(self.get(term) for term in terms) & WORD, 0)
        for word in range(size // width):
            held = register if register == "RZ" else f"R{int(register[1:]) + word}"
            places = self.state["SR_CTAID.X"], start // width + word
            if name == "STS":
                self.shared.view(f"<u{width}")[places[0][lanes], places[1][lanes]] = self.get(held)[lanes]
            elif name == "LDS":
                self.put(held, self.shared.view(f"<u{width}")[places].astype(np.int64), lanes)
            elif name == "LDC":
                self.put(held, self.constants.view(f"<u{width}")[places[1]].astype(np.int64), lanes)
            elif name == "ST":
                self.put(f"posted{word}", self.get(held), lanes)
            elif size == 16 and "CG" in flags:
                self.put(held, as_words(self.random.standard_normal(shape)), lanes)
            else:
                self.put(held, self.get(f"posted{word}" if "CV" in flags else "RZ"), lanes)

    def compare(self, flags: list[str], a: Lanes, b: Lanes) -> Lanes:
        difference = a - b if "U32" in flags else signed(a) - signed(b)
        if "X" in flags:  # These are high words, and CC has the low words' difference.
            difference = np.where(difference != 0, difference, self.get("CC"))
        return np.asarray(COMPARISONS[flags[0]](difference, 0))

    def compute_float(self, name: str, flags: list[str], sources: list[str]) -> Lanes:
        if name == "I2F":
            words = self.get(sources[0].split(".")[0])
            return as_words(signed(words) if "S32" in flags else words)
        if name == "FSETP":
            a, b = map(self.get_float, sources[1:3])
            holds = {"GEU": ~(a < b), "NAN": np.isnan(a + b)}[flags[0]]
            return np.asarray(LOGIC[flags[-1]](holds, self.get(sources[3])))
        a, *others = map(self.get_float, sources)
        if name == "F2I":
            return np.asarray(np.nan_to_num(a), np.int64)
        if name == "MUFU":
            return as_words({"RCP": 1 / a, "RSQ": a**-0.5, "EX2": 2**a}[flags[0]])
        return as_words(a + others[0] if name == "FADD" else a * others[0])

    def compute(self, name: str, flags: list[str], sources: list[str], lanes: Lanes) -> Lanes:
        """Carries are dropped, since only addresses of global memory have them."""
        if name in ("I2F", "F2I", "FSETP", "MUFU", "FADD", "FMUL"):
            return self.compute_float(name, flags, sources)
        values = [self.get(source) for source in sources[name == "ISETP" :]]
        a, b, c = (values + values[-1:] * 2)[:3]
        extend: Callable[[Lanes], Lanes] = (lambda words: words) if "U32" in flags else signed
        match name.removesuffix("32I"):
            case "MOV" | "S2R":
                result = a
            case "IADD":
                result = a + b
            case "ISUB":
                result = a - b
            case "ISCADD":
                result = (a << c) + b
            case "IMUL" | "IMAD":
                result = (extend(a) * extend(b) >> 32 * ("HI" in flags)) + (c if name == "IMAD" else 0)
            case "IMNMX":
                result = np.where((extend(a) < extend(b)) == c, a, b)
            case "VMNMX" if flags == ["S32", "S16", "MIN"]:  # The minimum of all three, as it is used here.
                result = np.minimum.reduce([signed(a), signed(b), signed(c)])
            case "VMNMX" if flags == ["UD", "U32", "U32", "MX", "MAX"]:
                result = np.maximum.reduce([a, b, c])
            case "I2I" if flags == ["U16", "U32", "SAT"]:
                result = np.minimum(a, 0xFFFF)
            case "LOP":
                result = LOGIC[flags[0]](a, b)
            case "SHL":
                result = a << b
            case "SHR":
                result = extend(a) >> b
            case "SHF":
                pair = c << 32 | a
                result = pair << b >> 32 if "L" in flags else pair >> b
            case "BFE" if "BREV" in flags:
                result = np.sum([(a >> bit & 1) << 31 - bit for bit in range(32)], axis=0)
            case "BFE":
                result = extend(a << 32 - (b & 255) - (b >> 8) & WORD) >> 32 - (b >> 8)
            case "BFI":
                field = (1 << (b >> 8)) - 1 << (b & 255)
                result = a << (b & 255) & field | c & ~field
            case "PRMT":
                picked = [(c << 32 | a) >> 8 * (b >> 4 * byte & 7) & 255 for byte in range(4)]
                result = np.sum([value << 8 * byte for byte, value in enumerate(picked)], axis=0)
            case "FLO" if "SH" in flags:
                result = np.where(a == 0, -1, 32 - np.frexp(a)[1])
            case "SEL":
                result = np.where(c, a, b)
            case "ICMP":
                result = np.where(self.compare(flags, c, 0 * c), a, b)
            case "ISET" | "ISETP":
                result = LOGIC[flags[-1]](self.compare(flags, a, b), c) * (1 if name == "ISETP" else -1)
            case "SHFL":
                result = np.take_along_axis(a, (b if "IDX" in flags else b ^ np.arange(WARP)) % WARP, axis=1)
            case "VOTE" if "ANY" in flags:
                result = ((b & lanes) << np.arange(WARP)).sum(axis=1, keepdims=True)
            case _:
                raise SystemExit(f"cannot follow {'.'.join([name, *flags])}; add it to kepler_warps.py")
        return np.asarray(result, np.int64)

    def step(self, instruction: Instruction, index_of: dict[int, int]) -> None:
        name, *flags = instruction.opcode.removesuffix(".S").split(".")
        operands = [operand.strip() for operand in instruction.operands.split(",")]
        lanes = self.active & (self.get(instruction.guard) != 0) if instruction.guard else self.active
        self.at += 1
        if name in ("SSY", "PBK"):
            self.stack.append((name, index_of[instruction.number], self.active))
        elif name == "BRA":
            if operands[0].startswith("CC."):
                lanes = lanes & COMPARISONS[operands[0][3:5]](self.get("CC"), 0)
            if lanes.any():
                if (self.active & ~lanes).any():
                    self.stack.append((name, self.at, self.active & ~lanes))
                self.active, self.at = lanes, index_of[instruction.number]
        elif name in ("BRK", "EXIT"):
            self.leave(lanes, "PBK" if name == "BRK" else None)
        elif name in ("LD", "LDG", "LDC", "LDS", "ST", "STS"):
            self.move(name, flags, operands, lanes)
        elif name not in UNCOMPUTED and name != "BAR" and lanes.any():
            target, *sources = operands[name == "SHFL" :]
            result = self.compute(name, flags, sources, lanes)
            self.put(target.removesuffix(".CC"), result, lanes)
            if target.endswith(".CC"):
                self.put("CC", result, lanes)
        if instruction.opcode.endswith(".S"):
            self.leave(lanes, "SSY")


def count_issued(kernel: Kernel, launch: Launch) -> list[int]:
    """How many warps issue each instruction, whether or not its guard holds."""
    index_of = {instruction.address: index for index, instruction in enumerate(kernel.code)}
    index_of |= {address - 8: index for address, index in index_of.items() if address % 64 == 8}  # Schedules.
    issued = [0] * len(kernel.code)
    ready, at_barrier = [Warps(kernel, launch)], list[Warps]()
    with np.errstate(all="ignore"):
        for _ in range(MOST_STEPS):
            if not ready:
                ready, at_barrier = at_barrier, []
            if not ready:
                return issued
            warps = ready.pop()
            running = np.asarray(warps.active.any(axis=1))
            if running.all():
                instruction = kernel.code[warps.at]
                issued[warps.at] += len(running)
                warps.step(instruction, index_of)
                (at_barrier if instruction.name == "BAR" else ready).append(warps)
            elif running.any():
                ready += [warps.only(running), warps.only(~running)]
            elif warps.stack:
                _, warps.at, warps.active = warps.stack.pop()
                ready.append(warps)
    raise SystemExit(f"{kernel.name} did not end within {MOST_STEPS} steps")
