"""Which files a model may read, and which may be written."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from onnxinit.errors import OnnxInitError


def data_file(model: Path | None, location: str, may_be_missing: bool) -> Path | None:
    """Return the real path of a model's data file, or None if it is missing and may be.

    ONNX Runtime's rule: it must resolve under the model's folder as named, or under the folder of the real model
    file. The second admits the Hugging Face cache, where both are links into one folder of blobs.
    """
    if model is None:
        if may_be_missing:
            return None
        raise OnnxInitError(f"The ModelProto points at the data file {location!r}. Pass the model's path instead.")
    outside = OnnxInitError(f"Data file {location!r} is outside the model's folder. Save the model with its data.")
    if not isinstance(location, str) or "\0" in location or PureWindowsPath(location).anchor:
        raise outside
    real = Path(os.path.realpath(model.parent / location))
    if not any(real.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise outside
    if os.path.isfile(real):  # noqa: PTH113 - unlike Path.is_file, it does not raise on a name that is too long
        return real
    if may_be_missing:
        return None
    raise OnnxInitError(
        f"Data file {location!r} is missing. Put it beside the model, or run `onnxinit reinit --without-data`."
    )


def data_path(output: Path, number: int = 0) -> Path:
    return output.with_name(f"{output.name}.{number}.data" if number else f"{output.name}.data")


def is_data_of(path: Path, output: Path) -> bool:
    return bool(re.fullmatch(rf"{re.escape(output.name)}(\.\d+)?\.data", path.name))


def default_output(model: Path, tag: str, is_text: bool) -> Path:
    if is_text:
        return model.with_suffix(f".{tag}{model.suffix}")
    stem = model.stem if model.suffix.lower() == ".onnx" else model.name
    return model.with_name(f"{stem}.{tag}.onnx")


def is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def require_replaceable(output: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is no ordinary file in an existing folder, or is one of the sources under any name."""
    if not is_utf8(output.name):
        raise OnnxInitError("The output's name is not UTF-8, which ONNX needs for a data file. Pass another to -o.")
    try:
        if output.exists() and not output.is_file():
            kind = "a folder" if output.is_dir() else "not a regular file"
            raise OnnxInitError(f"The output '{output}' is {kind}. Pass a file name to -o.")
        if output.is_symlink() and _is_standard_stream(output):
            raise OnnxInitError(f"The output '{output}' is a link to a standard stream. Pass a file name to -o.")
        if not output.parent.is_dir():
            raise OnnxInitError(f"The output's folder '{output.parent}' does not exist. Create it, or change -o.")
        for source in sources:
            if output.exists() and output.samefile(source):
                raise OnnxInitError(
                    f"Writing '{output}' would replace the source or input '{source}'. Pass another name to -o."
                )
    except OSError as error:
        raise unwritable(output, error) from error


def _is_standard_stream(path: Path) -> bool:
    """Such as /dev/stdout, which is a regular file while the stream is redirected to one."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def unwritable(output: Path, error: OSError) -> OnnxInitError:
    return OnnxInitError(f"Cannot write '{output}': {error.strerror}. Pass another place to -o.")
