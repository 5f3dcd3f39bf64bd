"""Search any file that is handed over with a model: a checkpoint, an archive, a model or numbers as text."""

import base64
import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxinit.audit.raw import Needles, chunks_of
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.graph.stored import Stored
from onnxinit.results.checks import Survivor
from onnxinit.storage.load import load
from onnxinit.storage.text import BINARY_START, UTF16_MARKS, text_format

Content = Callable[[], Iterator[bytes]]  # It can be read several times.

CHUNK_BYTES = 1 << 20
HEAD_BYTES = 4096
BASE64_GROUP = 4  # letters, which hold three bytes
_OPENERS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZIP = b"PK\x03\x04"
# zstd, 7-Zip, RAR, LZ4, Parquet, Git's packs, pickles and tar. The last two may encode or compress what they hold.
_UNREADABLE = re.compile(
    rb'\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04"M\x18|PAR1|PACK\0|\x80[\x02-\x05][\x95(\]}c]|.{257}ustar', re.DOTALL
)
_MODEL_AS_TEXT = re.compile(rb'\A[^\0]{0,200}\bir_?version"?\s*:[^\0]*\b(graph|opset_?import)\b', re.IGNORECASE)
_DECIMAL = re.compile(rb"-?\d+\.\d*(?:[eE][-+]?\d+)?|-?\d[eE]-\d+")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{24,}")  # A shorter run holds no needle.
_WIDER: list[np.dtype[Any]] = [np.dtype(np.float32), np.dtype(np.float16)]  # than one half type or the other
_ERRORS = (OSError, EOFError, RuntimeError, NotImplementedError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class FileSearch[Owner: Hashable]:
    """Looks for the tensors of several sources at once, and holds only a few bytes of each."""

    def __init__(self) -> None:
        self._needles = Needles[tuple[Owner, str]]()
        self._half_types: set[np.dtype[Any]] = set()
        self._found: dict[tuple[Owner, str], str | None] = {}  # the first file that has each tensor
        self.unsearched: list[str] = []

    def add(self, owner: Owner, wanted: list[Stored]) -> None:
        for stored in wanted:
            self._needles.add((owner, stored.name), stored, as_in_a_checkpoint=True)
            self._found[owner, stored.name] = None
            if stored.is_float and stored.bits == 16:
                self._half_types.add(stored.dtype)

    def survivors(self, owner: Owner) -> tuple[Survivor, ...]:
        found = self._found.items()
        return tuple(Survivor(name, f"the file {file}") for (each, name), file in found if each == owner and file)

    def scan(self, name: str, path: Path, is_model: bool) -> None:
        """The tensors of a model that is being verified are compared apart, so of its files only the bytes count."""
        try:
            for chunks in [chunks_of(path)] if is_model else self._readings(path):
                for tensor in self._needles.found_in(chunks):
                    self._found[tensor] = self._found[tensor] or name
        except (OnnxInitError, *_ERRORS):
            self.unsearched.append(name)

    def _readings(self, path: Path) -> Iterator[Iterator[bytes]]:
        """Yield the file's bytes in each way in which they may hold values."""
        for content in _contents(path):
            yield content()
            head = next(content(), b"")[:HEAD_BYTES]
            is_other_model = _MODEL_AS_TEXT.match(head) and not _is_model(path, head)
            if is_other_model or head.startswith((*_OPENERS, _ZIP)) or _UNREADABLE.match(head):
                raise NotImplementedError("it is in another format, or packed twice")
            yield from self._in_half_types(content)
            if b"\0" not in head or head.startswith(UTF16_MARKS):
                yield from (map(partial(_numbers_in, dtype=dtype), content()) for dtype in (np.float32, np.float16))
                for shift in range(BASE64_GROUP):
                    decoded = partial(_decoded, content, shift)
                    yield decoded()
                    yield from self._in_half_types(decoded)

    def _in_half_types(self, content: Content) -> Iterator[Iterator[bytes]]:
        """For a source that was rounded when it was exported, while its checkpoint was not."""
        for dtype in self._half_types:
            for wide in (each for each in _WIDER if each != dtype):
                for shift in range(wide.itemsize):
                    yield map(partial(_rounded, shift=shift, wide=wide, narrow=dtype), content())


def _contents(path: Path) -> Iterator[Content]:
    """What the file holds, once unpacked."""
    head = next(chunks_of(path), b"")[:HEAD_BYTES]
    if head.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            yield from (partial(_read, partial(archive.open, member)) for member in archive.infolist())
    elif opener := next((opener for mark, opener in _OPENERS.items() if head.startswith(mark)), None):
        yield partial(_read, partial(opener, path))
    elif _is_zlib(head):
        yield partial(_inflated, path)
    else:
        yield partial(chunks_of, path)
    if _is_model(path, head):
        yield partial(_values_of_model, path)


def _is_model(path: Path, head: bytes) -> bool:
    if path.suffix.lower() == ".onnx":
        return head.startswith(BINARY_START)
    return bool(text_format(path) and _MODEL_AS_TEXT.match(head))


def _is_zlib(head: bytes) -> bool:
    """As Git's loose objects and joblib's files are. Its header is too short to tell by."""
    try:
        return bool(zlib.decompressobj().decompress(head, HEAD_BYTES))
    except zlib.error:
        return False


def _values_of_model(path: Path) -> Iterator[bytes]:
    """A model may spell them as text, or as a list of varints."""
    for stored, *_ in index(load(path, without_data=True)).holdings:
        if stored.size and not stored.absent and not stored.is_text:
            yield from (slab.tobytes() for slab in stored.slabs())


def _read(open_file: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    with open_file() as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _inflated(path: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for data in chunks_of(path):
        while data:
            yield inflater.decompress(data, CHUNK_BYTES)
            data = inflater.unconsumed_tail
    yield inflater.flush()


@np.errstate(all="ignore")
def _numbers_in(text: bytes, dtype: type[np.floating[Any]]) -> bytes:
    """In half precision, numbers that were printed with fewer digits still match. UTF-16 has a zero after each."""
    return np.array(_DECIMAL.findall(text.replace(b"\0", b"")), float).astype(dtype).tobytes()


def _decoded(content: Content, shift: int) -> Iterator[bytes]:
    """Its runs of base64. A chunk may begin in the middle of a group of letters, so the caller tries each shift."""
    for text in content():
        runs = (run[shift:] for run in _BASE64.findall(text.translate(None, b"\0\r\n")))
        yield b"".join(base64.b64decode(run[: len(run) // BASE64_GROUP * BASE64_GROUP]) for run in runs)


@np.errstate(all="ignore")
def _rounded(data: bytes, shift: int, wide: np.dtype[Any], narrow: np.dtype[Any]) -> bytes:
    values = np.frombuffer(data[shift:], wide, max(len(data) - shift, 0) // wide.itemsize)
    return values.astype(np.float32).astype(narrow).tobytes()
