"""Compares the cost model's instructions for a token's products with those that the K80 build would issue."""

import argparse
import sys
from pathlib import Path

from kepler_warps import Launch, count_issued
from machine_code import ARCHITECTURE
from sass import read_object

KERNEL = "matvec::Kernel<1, false>"
SYMBOL = "matvec6KernelILi1ELb0E"
TOLERANCE = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=Path, required=True, help="a CUDA 11 toolkit")
    parser.add_argument("object", type=Path, help="the build's matvec.cu.o")
    parser.add_argument("launches", type=Path, help="what two_devices_test wrote to TANDEM_TEST_LAUNCHES")
    options = parser.parse_args()

    kernels = read_object(options.object, options.cuda, ARCHITECTURE).kernels
    kernel = next(kernel for kernel in kernels if kernel.name == KERNEL)
    launches: dict[int, Launch] = {}  # By the model's count, since layers repeat.
    for line in options.launches.read_text().splitlines():
        symbol, blocks, threads, shared_bytes, modelled, parameters = line.split()
        if SYMBOL in symbol:
            sizes = int(blocks), int(threads), int(shared_bytes)
            launches[int(modelled)] = Launch(*sizes, bytes.fromhex(parameters))
    if not launches:
        raise SystemExit(f"{options.launches} has no launch of {KERNEL}")

    print(f"{'Blocks':>8} {'Issued':>12} {'Modelled':>12}")
    failed = False
    for modelled_count, launch in launches.items():
        issued = sum(count_issued(kernel, launch))
        error = modelled_count / issued - 1
        print(f"{launch.blocks:8} {issued:12,} {modelled_count:12,} {error:+7.1%}")
        failed |= abs(error) > TOLERANCE
    if failed:
        print(f"error: the model is off by over {TOLERANCE:.0%}; correct workload.cc", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
