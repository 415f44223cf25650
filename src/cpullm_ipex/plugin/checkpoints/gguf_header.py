"""Parser for the metadata and the tensor table of a GGUF file. It does not import torch.

`gguf.GGUFReader` creates NumPy views for each array element, which takes tens of seconds for a
large vocabulary.
"""

import mmap
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

SUPPORTED_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
STRING_TYPE, ARRAY_TYPE = 8, 9
SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING_LENGTH = struct.Struct("<Q")


class GgufError(ValueError):
    """A GGUF file is malformed, or has an unsupported metadata value."""


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in PyTorch's dimension order
    type_id: int
    offset: int  # in bytes, from `GgufHeader.data_offset`


@dataclass(frozen=True)
class GgufHeader:
    path: str
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    data_offset: int

    def get_required(self, key: str) -> Any:
        if key not in self.metadata:
            raise GgufError(f"{self.path} has no {key}")
        return self.metadata[key]

    def build_value_error(self, key: str, reason: str) -> GgufError:
        """Build the exception that rejects the value of `key`."""
        value = repr(self.metadata.get(key))[:100]
        return GgufError(f"{self.path} has {key}={value}, which is not supported: {reason}")


class _Parser:
    def __init__(self, buffer: mmap.mmap) -> None:
        self._buffer, self.offset = buffer, 0

    def read_scalars(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._buffer, self.offset)
        self.offset += layout.size
        return values

    def read_string(self) -> str:
        start = self.offset + _STRING_LENGTH.size
        self.offset = start + _STRING_LENGTH.unpack_from(self._buffer, self.offset)[0]
        if self.offset > len(self._buffer):
            raise ValueError(f"the string at offset {start} extends past the end of the file")
        return self._buffer[start : self.offset].decode(errors="replace")

    def read_values(self, type_id: int, count: int) -> list[Any]:
        if type_id == STRING_TYPE:
            return [self.read_string() for _ in range(count)]
        if type_id not in SCALAR_FORMATS:
            raise ValueError(f"invalid value type {type_id} before offset {self.offset}")
        return list(self.read_scalars(SCALAR_FORMATS[type_id], count))

    def read_metadata_value(self) -> Any:
        (type_id,) = self.read_scalars("I")
        if type_id == ARRAY_TYPE:
            return self.read_values(*self.read_scalars("IQ"))
        return self.read_values(type_id, 1)[0]

    def read_tensor_info(self) -> TensorInfo:
        name, (dimension_count,) = self.read_string(), self.read_scalars("I")
        shape = self.read_scalars("Q", dimension_count)[::-1]
        return TensorInfo(name, shape, *self.read_scalars("IQ"))


def read_header(path: str) -> GgufHeader:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse_header(path, _Parser(data))
    except (ValueError, struct.error) as error:
        raise GgufError(f"{path} is truncated or is not a GGUF file: {error}") from error


def _parse_header(path: str, parser: _Parser) -> GgufHeader:
    magic, version, tensor_count, key_count = parser.read_scalars("sIQQ", 4)
    if magic != b"GGUF":
        raise ValueError(f"the magic number is {magic!r}")
    if version not in SUPPORTED_VERSIONS:
        raise ValueError(f"the little-endian version is {version}, not in {SUPPORTED_VERSIONS}")
    metadata = {parser.read_string(): parser.read_metadata_value() for _ in range(key_count)}
    tensors = [parser.read_tensor_info() for _ in range(tensor_count)]
    if len(metadata) < key_count or len({tensor.name for tensor in tensors}) < tensor_count:
        raise ValueError("a metadata key or a tensor name is duplicated")
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError(f"general.alignment={alignment!r} is not a positive integer")
    return GgufHeader(path, metadata, tensors, parser.offset + -parser.offset % alignment)
