"""Score the verdicts on the architectures of transformers, timm and torchvision. Prints the table in docs/replaced.md.

Usage: python scripts/leaks/zoo.py FOLDER [GLOB ...] [--python PATH ...] [--no-export]

Each architecture is exported twice with different weights, by both of PyTorch's exporters. A value that differs between
such twins is learned, and one that does not is a constant, so no labels are needed. Each file is scored as exported,
after each of four optimizers, and with its names and metadata removed. `--python` adds an environment with another
release of PyTorch. Exporting needs the `research` extra and takes hours; it goes on where it stopped. Exits 1 if a
file leaks.
"""

import argparse
import fnmatch
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from onnx import AttributeProto, helper, numpy_helper

import onnxinit

FORMS = ("exported", "onnxslim", "onnxsim", "onnxoptimizer", "onnxruntime", "anonymous")
OUTCOMES = ("leak", "unannounced", "announced", "refused", "accused")


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def contents(model):
    """Every tensor and attribute, under the name that onnxinit reports."""
    found = {}
    for graph in graphs(model.graph):
        found |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            for attribute in (each for each in node.attribute if each.type != AttributeProto.GRAPH):
                name = (
                    node.output[0] if node.op_type == "Constant" else f"{node.name or node.output[0]}.{attribute.name}"
                )
                found[name] = helper.get_attribute_value(attribute)
    return {
        name: numpy_helper.to_array(value).tobytes() if isinstance(value, onnx.TensorProto) else repr(value)
        for name, value in found.items()
    }


def anonymize(model, names):
    """Rename every value through `names`, which twins share, and drop all else that tells where it came from."""
    model.producer_name = model.producer_version = ""
    for graph in graphs(model.graph):
        values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
        for part in (model, graph, *graph.node, *values):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
        for value in values:
            value.name = names[value.name]
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = ([names[name] for name in side] for side in (node.input, node.output))
    return model


def score(first, second):
    """Return the names of the values behind each outcome."""
    before, other = contents(first), contents(second)
    if [node.op_type for node in first.graph.node] != [node.op_type for node in second.graph.node]:
        # A trace through a mixture of experts follows its weights. Then the nodes' names do not pair up.
        other = {tensor.name: other[tensor.name] for tensor in second.graph.initializer}
    try:
        result = onnxinit.reinit(first, verify=False)
    except onnxinit.OnnxInitError as error:
        return {"refused": [str(error)]}
    after = contents(result.model)
    assumed = {row.name for row in result.tensors if row.evidence == "assumed"}
    changed = [name for name, value in before.items() if other.get(name) == value != after.get(name)]
    return {
        "leak": [name for name, value in before.items() if other.get(name, value) != value == after.get(name)],
        "unannounced": [name for name in changed if name not in assumed],
        "announced": [name for name in changed if name in assumed],
        "accused": [survivor.name for survivor in audit(result.model, first).survivors],
    }


def audit(fresh, source):
    """The audit alone, which `verify` would follow with a run."""
    from onnxinit.pipeline.verify import audit_of
    from onnxinit.storage.load import load
    from onnxinit.structure.context import Context

    return audit_of(Context(load(fresh)), Context(load(source)))


def twins(folder):
    for exporter in ("legacy", "dynamo"):
        for form in FORMS:
            stem = f"{exporter}.{'exported' if form == 'anonymous' else form}"
            paths = [folder / f"{stem}.{twin}.onnx" for twin in (0, 1)]
            if all(path.exists() for path in paths):
                names = defaultdict(None, {"": ""})
                names.default_factory = lambda names=names: f"t{len(names)}"
                models = [
                    anonymize(onnx.load(path), names) if form == "anonymous" else onnx.load(path) for path in paths
                ]
                yield exporter, form, models


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm.*'")
    parser.add_argument("--python", action="append", default=[], help="of an environment with another PyTorch")
    parser.add_argument("--no-export", action="store_true", help="score what the folder already holds")
    arguments = parser.parse_args()

    def architectures():
        found = sorted(arguments.folder.glob("*/*/"))
        return [path for path in found if any(fnmatch.fnmatch(path.name, glob) for glob in arguments.globs)]

    if not arguments.no_export:
        import zoo_optimize

        script = Path(__file__).with_name("zoo_export.py")
        for python in (sys.executable, *arguments.python):
            subprocess.run([python, script, arguments.folder, *arguments.globs], check=True)
        for folder in architectures():
            zoo_optimize.optimize_all(folder)
    by_form, by_release, scored = defaultdict(Counter), defaultdict(Counter), set()
    for folder in architectures():
        release = f"PyTorch {folder.parent.name}"
        for exporter, form, models in twins(folder):
            found = {outcome: names for outcome, names in score(*models).items() if names}
            by_form[form].update(["files", *found])
            by_release[release].update(["files", *found])
            scored.add(folder.name)
            for outcome, names in found.items():
                print(outcome, release, folder.name, exporter, form, len(names), *names[:3], file=sys.stderr)
    print(f"{len(scored)} architectures\n\n| | Files | {' | '.join(OUTCOMES).title()} |\n|---{'|--:' * 6}|")
    for name, counts in ({form: by_form[form] for form in FORMS} | by_release).items():
        print(f"| {name} | {' | '.join(str(counts[column]) for column in ('files', *OUTCOMES))} |")
    return any(counts["leak"] for counts in by_form.values())


if __name__ == "__main__":
    sys.exit(main())
