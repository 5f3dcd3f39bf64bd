"""The zip file, and its text for a bug tracker."""

import getpass
import math
import os
import platform
import re
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import onnx

from onnxinit import __version__
from onnxinit.constants.round_numbers import FEW
from onnxinit.errors import OnnxInitError
from onnxinit.reduction.case import DATA_FILE_NAME, INPUTS_FILE, MODEL_FILE
from onnxinit.reduction.fault import Failure
from onnxinit.results.reports import Noise
from onnxinit.storage.model import Model, clear
from onnxinit.storage.tensors import tensors

TEXT_FILE = "report.md"
MAX_LINES = 60  # of the graph, and of the output
MAX_LINE_LENGTH = 500
NOISES: dict[Noise, str] = {
    "plain": "noise",
    "sized": "noise of about the real size",
    "like source": "noise with the rough statistics of each real channel",
}
HIDDEN = "***"
# From a root, a drive, a home folder or `./` to the last separator
_FOLDERS = re.compile(r"""(?<![\w/\\])(?:[A-Za-z]:|~|\.\.?|\\)?(?:[/\\]+[^\s"'`:,;()<>\[\]/\\]+)+[/\\]+""")
_LIBRARY = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def require_replaceable(output: Path) -> None:
    """An earlier report may be replaced, unless it has been edited."""
    if output.suffix.lower() != ".zip":
        raise OnnxInitError(f"The report is a zip file, and '{output}' is not named so. End the name with .zip.")
    if not output.is_file():
        return
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(output) as archive:
        if archive.comment == _seal(archive):
            return
    raise OnnxInitError(f"'{output}' exists, and is no report as `reduce` wrote it. Delete it, or pass another -o.")


def write_zip(path: Path, folder: Path, text: str) -> tuple[str, ...]:
    """Return its members. No date goes in, so that the same report has the same bytes."""
    files = [name for name in (MODEL_FILE, DATA_FILE_NAME, INPUTS_FILE) if (folder / name).exists()]
    with zipfile.ZipFile(path, "w") as archive:
        for name in files:
            with (folder / name).open("rb") as file, archive.open(_member(name), "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member)
        archive.writestr(_member(TEXT_FILE), text)
        archive.comment = _seal(archive)
    return (*files, TEXT_FILE)


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_DEFLATED
    member.compress_level = zlib.Z_BEST_COMPRESSION
    return member


def _seal(archive: zipfile.ZipFile) -> bytes:
    return " ".join(["onnxinit", *(f"{member.CRC:08x}" for member in archive.infolist())]).encode()


def report_text(model: Model, failure: Failure, noise: Noise, has_real_values: bool) -> str:
    values = f"Its weights and inputs are {NOISES[noise]}{', but for some real ones' if has_real_values else ''}."
    graph = _graph_text(model).splitlines()
    parts = [
        f"`{MODEL_FILE}` fails with {failure.status}. Its inputs are in `{INPUTS_FILE}`.",
        f"It was cut from a larger model by `onnxinit reduce`. {values}",
        _block(graph[:MAX_LINES], len(graph)),
    ]
    if output := failure.output.splitlines():
        parts += ["The output:", _block(output[-MAX_LINES:], len(output))]
    return "\n\n".join([*parts, f"Versions: {', '.join(_versions())}.\n"])


def cleaned(failure: Failure, folder: Path, known: Sequence[Path]) -> Failure:
    """Without the author's paths, files, user and host. `folder` is the one that the check was given."""
    output, headline = (_without_authors_words(text, folder, known) for text in (failure.output, failure.headline))
    return Failure(failure.status, output, headline)


def _without_authors_words(text: str, folder: Path, known: Sequence[Path]) -> str:
    """A path keeps its last part, or its part within a library. `known` paths may have spaces, and lose their names."""
    text = text.replace(f"{folder}{os.sep}", "").replace(str(folder), ".")
    paths = [path.absolute() for path in known]
    folders = {str(parent) for path in (*paths, Path.cwd() / "_", Path.home() / "_") for parent in path.parents}
    for each in sorted(folders, key=len, reverse=True):
        if " " in each:
            text = text.replace(each, each.replace(" ", "_"))
    text = _FOLDERS.sub(lambda found: _LIBRARY.sub("", found[0]) if _LIBRARY.match(found[0]) else "", text)
    words = {path.name for path in paths} | {platform.node()}
    with suppress(OSError):
        words.add(getpass.getuser())
    for word in sorted(filter(None, words - {MODEL_FILE, INPUTS_FILE}), key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(word)}(?!\w)", HIDDEN, text)
    return text


def _graph_text(model: Model) -> str:
    """Of a table, it shows only the type and the shape."""
    proto = model.copy().proto
    del proto.metadata_props[:]
    for tensor in tensors(proto):
        if math.prod(tensor.dims) > FEW:
            clear(tensor)
    return onnx.printer.to_text(proto)


def _block(lines: list[str], total: int) -> str:
    shown = [line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]} ..." for line in lines]
    left_out = f"\n\n{total - len(lines)} more lines are left out." if total > len(lines) else ""
    return "\n".join(f"    {line}" for line in shown) + left_out


def _versions() -> list[str]:
    runtimes = [each for each in metadata.distributions() if each.name.lower().startswith("onnxruntime")]
    libraries = sorted({f"{each.name} {each.version}" for each in runtimes})
    machine = f"{platform.system()} {platform.machine()}"
    return [f"onnxinit {__version__}", f"onnx {onnx.__version__}", *libraries, machine]
