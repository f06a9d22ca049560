"""Adds up JUnit reports: names each skipped and each failed test, and closes with the totals."""

import argparse
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree


@dataclass
class Tally:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By reason.

    def add_run(self, folder: Path, exit_status: int) -> None:
        """A runner that failed or ran nothing counts as a failure, even if no report of its own says so."""
        passed_before, failed_before = self.passed, len(self.failed)
        for report in sorted(folder.glob("*.xml")):
            for case in ElementTree.parse(report).iter("testcase"):
                self._add_case(case)
        if len(self.failed) == failed_before and (exit_status != 0 or self.passed == passed_before):
            self.failed.append(f"{folder.name} crashed or ran no test (exit status {exit_status})")

    def _add_case(self, case: ElementTree.Element) -> None:
        name = ".".join(filter(None, [case.get("classname"), case.get("name")]))
        skip = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            self.failed.append(name)
        elif skip is not None:
            # GoogleTest puts the file and line first.
            lines = skip.get("message", "").strip().splitlines() or ["no reason given"]
            self.skipped[lines[-1]].append(name)
        elif case.get("status") == "notrun":
            self.skipped["disabled"].append(name)
        else:
            self.passed += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs=2, action="append", required=True, metavar=("FOLDER", "EXIT_STATUS"))
    tally = Tally()
    for folder, exit_status in parser.parse_args().run:
        tally.add_run(Path(folder), int(exit_status))

    for reason, names in tally.skipped.items():
        print(f"\nSkipped ({reason}):", *names, sep="\n  ")
    if tally.failed:
        print("\nFailed:", *tally.failed, sep="\n  ")
    skipped = sum(map(len, tally.skipped.values()))
    print(f"\n{tally.passed} passed, {len(tally.failed)} failed, {skipped} skipped")
    return 1 if tally.failed else 0


if __name__ == "__main__":
    sys.exit(main())
