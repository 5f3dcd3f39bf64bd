"""Lay a model out in files, and stream its payloads into them on all cores."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxinit.errors import OnnxInitError
from onnxinit.machine import MAX_THREADS, usable_cores
from onnxinit.storage import paths, text, wire
from onnxinit.storage.load import MAX_FILE_BYTES
from onnxinit.storage.model import DATA_FILE, HOME, ORIGIN, Model, clear, notes
from onnxinit.storage.payloads import FileRange, InMemory, Payload, whole
from onnxinit.storage.tensors import tensors
from onnxinit.storage.varints import Varints

Progress = Callable[[int, int], None]  # bytes written, bytes in all
Placement = list[tuple[int, Payload]]  # each payload with its offset in the file

PAGE_BYTES = 4096  # the alignment that the ONNX specification advises, so that a runtime can map the data
BATCH_BYTES = 1 << 18


def write(
    model: Model, path: Path, name_data: Callable[[str], str], external: bool, progress: Progress | None
) -> list[str]:
    """Write the model, and return the names of its data files. Tensors go where they were, if they fit.

    `name_data` gives the name for each data file of the source's, and for "", which stands for none.
    """
    proto, is_text = model.copy().proto, text.text_format(path)
    linked = [(tensor, model.payload(tensor), own) for tensor in tensors(proto) if (own := notes(tensor))]
    inline_bytes = sum(
        _as_stored(payload, own[HOME]).nbytes for _, payload, own in linked if payload and own[HOME] != DATA_FILE
    )
    # A link is longer than the tags and lengths that replace it, so this sum errs on the safe side.
    external = external or inline_bytes + proto.ByteSize() > MAX_FILE_BYTES
    inline: list[Payload] = []
    origins = {own.get(ORIGIN, "") for _, _, own in linked if external or own[HOME] == DATA_FILE}
    data_names = {origin: name_data(origin) for origin in sorted(origins, key=lambda origin: (not origin, origin))}
    data = {name: Placement() for name in data_names.values()}
    for tensor, found, own in linked:
        payload, home = found or InMemory(tensor.raw_data), own[HOME]
        clear(tensor, own)
        if external or home == DATA_FILE:
            name = data_names[own.get(ORIGIN, "")]
            _point(tensor, name, _append(data[name], payload), payload.nbytes)
        else:
            payload = _as_stored(payload, home)
            tensor.MergeFromString(wire.field(home, whole(payload) if is_text else wire.token(len(inline))))
            inline.append(payload)
    placement: Placement = []
    pieces = [text.serialize(path, proto)] if is_text else wire.splice(proto.SerializeToString(), inline, _nbytes)
    for piece in pieces:
        placement.append((_end(placement), InMemory(piece) if isinstance(piece, bytes) else piece))
    stream({path: placement} | {path.parent / name: part for name, part in data.items()}, progress)
    return list(data)


def _as_stored(payload: Payload, home: str) -> Payload:
    """Its bytes as that field holds them."""
    return payload.encoded if isinstance(payload, Varints) and home in wire.VARINT_FIELDS else payload


def _nbytes(payload: Payload) -> int:
    return payload.nbytes


def to_proto(model: Model) -> ModelProto:
    """Return the model with all of its values in the proto."""
    proto = model.copy().proto
    for tensor in tensors(proto):
        if tensor.external_data:
            payload, home = model.payload(tensor) or InMemory(tensor.raw_data), notes(tensor)[HOME]
            clear(tensor)
            if home in ("raw_data", DATA_FILE):
                tensor.raw_data = whole(payload)
            else:
                tensor.MergeFromString(wire.field(home, whole(_as_stored(payload, home))))
    return proto


def point_at_files(model: Model, scratch: Path) -> Path:
    """Make the proto's links real external data, and return the folder that they are relative to.

    Values that are all in files already stay there. Otherwise they are written to the scratch folder.
    """
    linked = [(tensor, payload) for tensor in tensors(model.proto) if (payload := model.payload(tensor))]
    ranges = [payload for _, payload in linked if isinstance(payload, FileRange)]
    if len(ranges) < len(linked) or not all(paths.is_utf8(path.name) for path in {span.path for span in ranges}):
        spill, placement = scratch / "values", Placement()
        ranges = [FileRange(spill, _append(placement, payload), payload.nbytes) for _, payload in linked]
        stream({spill: placement}, None)
    real = {path: path.resolve() for path in {span.path for span in ranges}}
    folder = Path(os.path.commonpath([path.parent for path in real.values()] or [scratch]))
    locations = {path: resolved.relative_to(folder).as_posix() for path, resolved in real.items()}
    for (tensor, _), span in zip(linked, ranges, strict=True):
        clear(tensor)
        _point(tensor, locations[span.path], span.offset_bytes, span.nbytes)
    return folder


def _end(placement: Placement) -> int:
    return placement[-1][0] + placement[-1][1].nbytes if placement else 0


def _append(placement: Placement, payload: Payload) -> int:
    alignment = PAGE_BYTES if payload.nbytes >= PAGE_BYTES else 16
    placement.append((-(-_end(placement) // alignment) * alignment, payload))
    return placement[-1][0]


def _point(tensor: TensorProto, location: str, offset_bytes: int, nbytes: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset_bytes), ("length", nbytes)):
        tensor.external_data.add(key=key, value=str(value))


def stream(files: dict[Path, Placement], progress: Progress | None) -> None:
    total, folder = sum(map(_end, files.values())), next(iter(files)).parent
    if total > (free := shutil.disk_usage(folder).free):
        raise OnnxInitError(
            f"The weights need {total:,} bytes, and the disk of '{folder.parent}' has {free:,} free. "
            "Make room, or choose another disk with -o or TMPDIR."
        )
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    for path, placement in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.truncate(_end(placement))
        _fill(path, placement, advance)
    advance(total - done)


def _jobs(placement: Placement) -> Iterator[tuple[int, list[tuple[Payload, int]]]]:
    """Yield each offset with the chunks to write there. Small neighbours make one write together."""
    first, end, chunks = 0, 0, list[tuple[Payload, int]]()
    for offset, payload in placement:
        for index, start in enumerate(range(offset, offset + payload.nbytes, payload.chunk_bytes)):
            stop = min(start + payload.chunk_bytes, offset + payload.nbytes)
            if start != end or stop - first > BATCH_BYTES:
                yield first, chunks
                first, chunks = start, []
            chunks.append((payload, index))
            end = stop
    yield first, chunks


def _fill(path: Path, placement: Placement, advance: Callable[[int], None]) -> None:
    """Write every chunk at its place. The calling thread works too, and Ctrl-C stops all after their chunk."""
    jobs, lock, failures = _jobs(placement), threading.Lock(), list[BaseException]()

    def work() -> None:
        try:
            with path.open("r+b") as file:
                written = 0
                while not failures:
                    with lock:
                        advance(written)
                        job = next(jobs, None)
                    if job is None:
                        return
                    file.seek(job[0])
                    parts = [payload.chunk(index) for payload, index in job[1]]
                    written = file.write(parts[0] if len(parts) == 1 else b"".join(parts))
        except BaseException as failure:
            failures.append(failure)

    workers = min(usable_cores(), MAX_THREADS, 1 + _end(placement) // InMemory.chunk_bytes)
    threads = [threading.Thread(target=work, daemon=True) for _ in range(workers - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
