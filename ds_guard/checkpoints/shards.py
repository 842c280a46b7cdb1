"""Opens one checkpoint file: torch's zip format, its older stream format, or safetensors."""

from __future__ import annotations

import io
import json
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.pickles import InertUnpickler, Storage, Tensor
from ds_guard.checkpoints.stretches import Stretch

_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the padding
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
}


class TruncatedError(Exception):
    """The file ends before its contents do."""


class _Extent(NamedTuple):
    start: int
    nbytes: int
    checksum: int = 0
    """0 where the writer stored none."""


@contextmanager
def open_shard(path: Path) -> Iterator[Shard]:
    with path.open("rb") as file:
        yield Shard(path, file)


class Shard:
    """Reads a file's structure, and knows where its tensors lie. `root` is what was saved, in inert form."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.names: set[str] = set()
        """Every global that the pickle refers to."""
        self.storages: dict[str, Storage] = {}
        self.path = path
        self.file = file
        self._size = os.fstat(file.fileno()).st_size
        self._extents: dict[str, _Extent] = {}
        if self._size < 8:
            raise TruncatedError
        if path.suffix == ".safetensors":
            self.root: Any = self._read_safetensors()
        elif self._read(0, 4) == _ZIP_SIGNATURE:
            self.root = self._read_zip()
        else:
            self.root = self._read_stream()
        if any(extent.start + extent.nbytes > self._size for extent in self._extents.values()):
            raise TruncatedError

    def checksum_of(self, storage: Storage) -> int:
        """Return the CRC-32 that was stored for a storage, or 0 if there is none."""
        return self._extents[storage.key].checksum

    def stretch_of(self, storage: Storage, owner: int, dtype: str) -> Stretch:
        """Return what to read for a storage's checksum, and to learn whether all of it is finite."""
        start, nbytes, checksum = self._extents[storage.key]
        end = start + nbytes if checksum else None
        return Stretch(owner, start, nbytes, dtype, counts_all=False, checksum_end=end)

    def stretches_of(self, tensor: Tensor, owner: int) -> Iterator[Stretch]:
        """Yield what to read to count a tensor's NaN and inf."""
        width, extent = FORMATS[tensor.dtype].width, self._extents[tensor.storage.key]
        covered = 0
        for offset, length in tensor.runs():
            covered += length
            if offset < 0 or max(offset + length, covered) * width > extent.nbytes:
                raise ValueError("a tensor is larger than its storage")
            yield Stretch(owner, extent.start + offset * width, length * width, tensor.dtype)

    def read_values(self, tensor: Tensor, start: int, count: int) -> bytes:
        """Read `count` values of a contiguous tensor of floats."""
        width, extent = FORMATS[tensor.dtype].width, self._extents[tensor.storage.key]
        return self._read(extent.start + (tensor.offset + start) * width, count * width)

    def _read(self, start: int, nbytes: int) -> bytes:
        if start + nbytes > self._size:
            raise TruncatedError
        return os.pread(self.file.fileno(), nbytes, start)

    def _unpickle(self, file: BinaryIO) -> Any:
        return InertUnpickler(file, self.names, self.storages).load()

    def _read_zip(self) -> Any:
        try:
            archive = zipfile.ZipFile(self.file)
        except zipfile.BadZipFile:  # the directory is written last
            raise TruncatedError from None
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it is compressed, which torch.save never does")
        structure = self._locate(members["data.pkl"])
        root = self._unpickle(io.BytesIO(self._read(structure.start, structure.nbytes)))
        for key, storage in self.storages.items():
            self._extents[key] = self._locate(members[f"data/{key}"])
            if self._extents[key].nbytes < storage.nbytes:
                raise TruncatedError
        return root

    def _locate(self, member: zipfile.ZipInfo) -> _Extent:
        skipped = sum(_ZIP_HEADER.unpack(self._read(member.header_offset, _ZIP_HEADER.size)))
        return _Extent(member.header_offset + _ZIP_HEADER.size + skipped, member.file_size, member.CRC)

    def _read_stream(self) -> Any:
        if self._read(0, 1) != pickle.PROTO:
            raise ValueError("it was not written by torch.save")
        try:
            first = self._unpickle(self.file)
            if first != _STREAM_MAGIC:
                return first  # a plain pickle
            _protocol, _system, root, keys = (self._unpickle(self.file) for _ in range(4))
        except (EOFError, pickle.UnpicklingError):
            if self.file.tell() >= self._size:
                raise TruncatedError from None
            raise
        position = self.file.tell()
        for key in keys:
            start = position + 8  # after the number of elements
            self._extents[key] = _Extent(start, self.storages[key].nbytes)
            position = start + self.storages[key].nbytes
        return root

    def _read_safetensors(self) -> dict[str, Tensor]:
        length = int.from_bytes(self._read(0, 8), "little")
        if length > _MAX_SAFETENSORS_HEADER:
            raise ValueError("it is not a safetensors file")
        header = json.loads(self._read(8, length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            storage = self.storages[name] = Storage(name, entry["dtype"], end - begin)
            self._extents[name] = _Extent(8 + length + begin, end - begin)
            dtype = _SAFETENSORS_DTYPES.get(entry["dtype"], "")
            shape = tuple(map(int, entry["shape"]))
            if dtype and math.prod(shape) * FORMATS[dtype].width != end - begin:
                raise ValueError(f"the shape of {name} does not match its size")
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            tensors[name] = Tensor(storage, dtype, 0, shape, strides)
        return tensors
