"""Count the files on which the default run is right and quiet. Prints the table in docs/replaced.md.

Usage: python scripts/leaks/unseen.py FOLDER {first,second} [GLOB ...]

FOLDER holds the twins of library_export.py, or single trained files. A hash of its name puts each in one half, so that
the rules can be mended on the first and measured on the second. Twins show which values are learned. A single file has
only the audit to show a leak, and any doubt counts against it. Exits 1 if a file leaks or changes in silence.
"""

import argparse
import fnmatch
import hashlib
import re
import sys
from collections import Counter
from pathlib import Path

import onnx
from zoo import audit, contents

import onnxinit
from onnxinit.verdicts.policy import INPUT_STATISTICS

HALVES = ("first", "second")
FAULTS = ("failed", "unverified", "leak", "silent change", "named change", "doubt", "warning")
# These describe the rule's signal, and the run has measured what they say.
SIGNAL_WARNING = re.compile(r"has (exploded|vanished)|hardly depend on the input")


def half_of(name):
    return HALVES[hashlib.sha256(name.encode()).digest()[0] % 2]


def files_of(path):
    """A file by itself, or the pair of twins in a folder."""
    if path.suffix == ".onnx":
        return [path]
    second = next(path.glob("*.1.onnx"), None)
    return [second.with_name(second.name.replace(".1.", ".0.")), second] if second else []


def source_runs(path):
    try:
        return onnxinit.verify(path).verification.status == "verified"
    except onnxinit.OnnxInitError:
        return False


def score(path, twin=None):
    """Return what is behind each fault."""
    source = onnx.load(path)
    try:
        result = onnxinit.reinit(source)
    except onnxinit.OnnxInitError as error:
        return {"failed": [str(error)]}
    verification = result.verification
    doubts = [row.name for row in result.tensors if row.evidence == "assumed" and row.reason != INPUT_STATISTICS]
    found = {
        "unverified": [verification.reason] if verification.status != "verified" else [],
        "warning": [warning for warning in verification.warnings if not SIGNAL_WARNING.search(warning)],
    }
    if not twin:
        return found | {"doubt": doubts, "leak": [each.name for each in audit(result.model, source).survivors]}
    before, other, after = contents(source), contents(onnx.load(twin)), contents(result.model)
    learned = {name for name, value in before.items() if other.get(name, value) != value}
    changed = [name for name, value in before.items() if other.get(name) == value != after.get(name)]
    named = {row.name for row in result.tensors if row.evidence == "assumed"}
    return found | {
        "leak": [name for name in learned if before[name] == after.get(name)],
        "silent change": [name for name in changed if name not in named],
        "named change": [name for name in changed if name in named],
        "doubt": [name for name in doubts if name in learned],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("globs", nargs="*", default=["*"])
    arguments = parser.parse_args()
    counts = Counter()
    for path in sorted(arguments.folder.iterdir()):
        is_chosen = any(fnmatch.fnmatch(path.name, glob) for glob in arguments.globs)
        files = files_of(path) if is_chosen and half_of(path.name) == arguments.half else []
        if not files:
            continue
        found = {fault: names for fault, names in score(*files).items() if names}
        counts.update(["files", *(found or ["right and quiet"])])
        for fault, names in found.items():
            note = "(the source too)" if fault == "unverified" and not source_runs(files[0]) else ""
            print(path.name, fault.upper(), note, len(names), *names[:4], file=sys.stderr)
    columns = ("files", "right and quiet", *FAULTS)
    print(f"| {' | '.join(column.capitalize() for column in columns)} |\n{'|--:' * len(columns)}|")
    print(f"| {' | '.join(str(counts[column]) for column in columns)} |")
    return bool(counts["leak"] or counts["silent change"])


if __name__ == "__main__":
    sys.exit(main())
