"""A model in memory: its proto without the large payloads, and a payload for each of them.

A tensor whose payload is elsewhere has the external location `#N`, where N is its payload's number. onnx's checker
and shape inference accept that form, and it survives any copy of the proto. Further `external_data` entries
remember how the tensor was stored, and the writer removes them all.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxinit.storage.payloads import Absent, Payload, whole
from onnxinit.storage.tensors import DATA_FIELDS
from onnxinit.storage.wire import LARGE_BYTES

HOME = "home"  # the payload field that the values go to, or DATA_FILE
DATA_FILE = "file"
ORIGIN = "origin"  # the data file that it was in, as the source names it
EXPLICIT = "explicit"  # present if `data_location` was spelled out, as onnx.load leaves it
_CLEARED = (*DATA_FIELDS, "external_data")


@dataclass
class Model:
    proto: ModelProto
    path: Path | None = None
    payloads: list[Payload] = field(default_factory=list)
    data_files: set[Path] = field(default_factory=set)
    is_text: bool = False  # its file is in a text format, which no runtime reads

    @property
    def files(self) -> list[Path]:
        return [*filter(None, [self.path]), *sorted(self.data_files)]

    @property
    def absent_bytes(self) -> int:
        """How much it declared and came without."""
        return sum(payload.nbytes for payload in self.payloads if isinstance(payload, Absent))

    def copy(self, proto: ModelProto | None = None) -> Model:
        """Return an independent model with this one's payloads, around its own proto or one derived from it."""
        if proto is None:
            proto = ModelProto()
            proto.CopyFrom(self.proto)
        return replace(self, proto=proto, payloads=self.payloads.copy())

    def payload(self, tensor: TensorProto) -> Payload | None:
        """Return where the tensor's values are, or None if they are in the proto."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        return self.payloads[int(tensor.external_data[0].value[1:])]

    def assign(self, tensor: TensorProto, payload: Payload, home: str | None = None) -> None:
        """Replace a tensor's values. It stays in the model file or a data file, as it was, unless `home` is given."""
        own = notes(tensor)
        home = home or (DATA_FILE if own.get(HOME) == DATA_FILE else "raw_data")
        clear(tensor, own)
        explicit = tensor.HasField("data_location")
        if payload.nbytes >= LARGE_BYTES or isinstance(payload, Absent):
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=f"#{len(self.payloads)}")
            self.payloads.append(payload)
        else:
            tensor.raw_data = whole(payload)
            if home != DATA_FILE:
                return
        tensor.external_data.add(key=HOME, value=home)
        if ORIGIN in own:
            tensor.external_data.add(key=ORIGIN, value=own[ORIGIN])
        if explicit:
            tensor.external_data.add(key=EXPLICIT)


def notes(tensor: TensorProto) -> dict[str, str]:
    entries = tensor.external_data
    return {entry.key: entry.value for entry in entries} if entries else {}


def clear(tensor: TensorProto, own: dict[str, str] | None = None) -> None:
    """Remove a tensor's values and every pointer to them. `own` is its notes, if they are at hand."""
    if EXPLICIT in (notes(tensor) if own is None else own):
        tensor.data_location = TensorProto.DEFAULT
    elif tensor.data_location == TensorProto.EXTERNAL:
        tensor.ClearField("data_location")
    for name in _CLEARED:
        tensor.ClearField(name)
