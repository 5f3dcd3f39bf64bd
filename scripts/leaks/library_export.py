"""Export the architectures of libraries.txt, each with two sets of weights.

Usage: python scripts/leaks/library_export.py FOLDER [GLOB ...]

It needs what zoo_export.py needs, and the libraries that the list names. It writes FOLDER/NAME/EXPORTER.TWIN.onnx. One
architecture in three goes to the dynamo exporter, which is slow, and so does any that the legacy exporter refuses.
"""

import contextlib
import fnmatch
import importlib
import re
import sys
import traceback
import zlib
from pathlib import Path

import torch
from zoo_export import Outputs, export_all, trained

LIST = Path(__file__).with_name("libraries.txt")
ROWS = [line.split(" | ") for line in LIST.read_text().splitlines() if not line.startswith("#")]
ARCHITECTURES = {name: (module, inputs) for name, module, inputs in ROWS}
INDICES = 8  # Every table in the list has as many rows.


def evaluate(expression):
    """Import each module that a dotted name goes through, and return the value."""
    names = {"nn": torch.nn, "f": torch.rand, "i": lambda *shape: torch.randint(1, INDICES, shape)}
    for dotted in re.findall(r"\b[a-z]\w*(?:\.\w+)+", expression):
        parts = dotted.split(".")
        with contextlib.suppress(ModuleNotFoundError):
            names[parts[0]] = importlib.import_module(parts[0])
            for length in range(2, len(parts)):
                importlib.import_module(".".join(parts[:length]))
    return eval(expression, names)


def export(name, folder):
    module, inputs = ARCHITECTURES[name]
    inputs = evaluate(f"({inputs},)")
    exporters = ("legacy", "dynamo") if zlib.crc32(name.encode()) % 3 else ("dynamo", "legacy")
    for exporter in exporters:
        options = {"dynamo": True, "external_data": False} if exporter == "dynamo" else {"dynamo": False}
        try:
            for twin in (0, 1):
                model = Outputs(trained(lambda: evaluate(module), twin), None).eval()
                torch.onnx.export(model, inputs, folder / f"{exporter}.{twin}.onnx", opset_version=18, **options)
            return
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    globs = sys.argv[2:] or ["*"]
    chosen = [name for name in ARCHITECTURES if any(fnmatch.fnmatch(name, glob) for glob in globs)]
    export_all(chosen, Path(sys.argv[1]), export)
