"""Checks that an unpacked tarball needs nothing but glibc 2.31. Runs on Python 3.8 and later."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

GLIBC = (2, 31)
GLIBC_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so\.\d+")


@dataclass
class Elf:
    search_path: list[str]
    needs: dict[str, set[str]]  # The symbol versions wanted of each library.
    versions: set[str]  # Those that it defines.


def read_elf(path: Path) -> Elf:
    command = ["readelf", "--wide", "--dynamic", "--version-info", str(path)]
    text = subprocess.check_output(command, text=True, env={**os.environ, "LC_ALL": "C"})
    needs: dict[str, set[str]] = {name: set() for name in re.findall(r"\(NEEDED\).*\[(.*)\]", text)}
    for part in text.split(" File: ")[1:]:
        needs.setdefault(part.split()[0], set()).update(re.findall(r"Name: (\S+) +Flags", part))
    folders = [f for path in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", text) for f in path.split(":")]
    return Elf(folders, needs, set(re.findall(r"Cnt: \d+ +Name: (\S+)", text)))


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def is_in_old_glibc(version: str) -> bool:
    numbers = re.fullmatch(r"GLIBC_(\d+)\.(\d+)(\.\d+)?", version)
    return numbers is not None and (int(numbers[1]), int(numbers[2])) <= GLIBC


def faults_of(path: Path, bundle: dict[Path, Elf]) -> Iterator[str]:
    folders = []
    for folder in bundle[path].search_path:
        if folder.startswith("$ORIGIN"):
            folders.append(Path(folder.replace("$ORIGIN", str(path.parent))).resolve())
        else:
            yield f"looks for libraries in {folder or '.'}, outside the tarball"
    for name, versions in bundle[path].needs.items():
        if GLIBC_LIBRARY.fullmatch(name):
            missing = {version for version in versions if not is_in_old_glibc(version)}
        else:
            library = next((bundle[folder / name] for folder in folders if folder / name in bundle), None)
            if library is None:
                yield f"needs {name}, which it would not find in the tarball"
                continue
            missing = versions - library.versions
        if missing:
            yield f"needs a newer {name}, for {', '.join(sorted(missing))}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.resolve()
    bundle = {path: read_elf(path) for path in sorted(root.rglob("*")) if path.is_file() and is_elf(path)}
    faults = [f"{path.relative_to(root)} {fault}" for path in bundle for fault in faults_of(path, bundle)]
    if root / "bin" / "tandem" not in bundle:
        faults.append(f"{root} has no bin/tandem")
    print("\n".join(faults) or f"{len(bundle)} programs and libraries need only each other and glibc 2.31")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
