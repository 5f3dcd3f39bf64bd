"""Where a tensor's bytes come from. A payload yields them in chunks, in any order and from any thread."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

from onnxinit.errors import OnnxInitError

READ_AHEAD_BYTES = 4096  # Most reads take a few values. Python's own 128 KiB would be copied for each.


class Payload(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def chunk_bytes(self) -> int:
        """The length of every chunk but the last."""

    def chunk(self, index: int) -> bytes | memoryview: ...


def chunk_numbers(payload: Payload) -> range:
    return range(-(-payload.nbytes // payload.chunk_bytes))


def whole(payload: Payload) -> bytes:
    return b"".join(map(payload.chunk, chunk_numbers(payload)))


class Readable(ABC):
    """A payload with random access."""

    chunk_bytes = 1 << 20
    nbytes: int

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes: ...

    def chunk(self, index: int) -> bytes:
        return self.read(index * self.chunk_bytes, min((index + 1) * self.chunk_bytes, self.nbytes))


class InMemory(Readable):
    def __init__(self, data: bytes) -> None:
        self.data, self.nbytes = data, len(data)

    def read(self, start: int, stop: int) -> bytes:
        return self.data[start:stop]


class FileRange(Readable):
    """Bytes of a file. It is read, not mapped, because a mapped file that shrinks kills the process."""

    def __init__(self, path: Path, offset_bytes: int, nbytes: int) -> None:
        self.path, self.offset_bytes, self.nbytes = path, offset_bytes, nbytes

    def read(self, start: int, stop: int) -> bytes:
        try:
            with self.path.open("rb", buffering=READ_AHEAD_BYTES) as file:
                file.seek(self.offset_bytes + start)
                data = file.read(stop - start)
        except OSError as error:
            raise OnnxInitError(f"Cannot read '{self.path}': {error.strerror}. Check the file and retry.") from error
        if len(data) != stop - start:
            raise OnnxInitError(f"'{self.path}' shrank while it was being read. Retry once nothing writes to it.")
        return data


class Absent(Readable):
    """Values that the model declares and does not have."""

    def __init__(self, name: str, nbytes: int) -> None:
        self.name, self.nbytes = name, nbytes

    def read(self, start: int, stop: int) -> bytes:
        raise OnnxInitError(f"Tensor {self.name!r} has no values. Run `onnxinit reinit` on all of the model first.")
