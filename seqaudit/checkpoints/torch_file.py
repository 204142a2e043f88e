"""Reads the zip and legacy formats of `torch.save` without calling `torch.load`."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

import torch
from torch import Tensor

from seqaudit.checkpoints.inert_pickle import (
    PersistentReference,
    Stub,
    as_dict,
    get_attributes,
    get_qualified_name,
    load_inert,
)
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

MAX_MEMBERS = 100_000
# torch.save does not compress, and weights compress poorly if the archive is recompressed.
MAX_EXPANSION = 10
_CHUNK_BYTES = 2**18

EXPORT_ADVICE = (
    "Export the model to ONNX with torch.onnx.export(module.eval(), inputs, 'model.onnx', external_data=False, "
    "dynamic_shapes=({0: 'rows'},) * len(inputs)), where inputs is (ids,) or (ids, lengths); that needs the onnxscript "
    "package. Or audit it from Python through seqaudit.from_module or from_function (see docs/checkpoints.md)"
)
_PROGRAM_FORMATS_BY_MEMBER = {
    "constants.pkl": "a TorchScript program",
    "archive_format": "a torch.export program (.pt2)",
    "serialized_exported_program.json": "a torch.export program (.pt2)",
}
_FUNCTION_ADVICE = "Export the model to ONNX, or audit it from Python through seqaudit.from_function"
_OTHER_FORMATS_BY_SIGNATURE = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Download them with `git lfs pull`",
    b"\x89HDF": f"an HDF5 file, as Keras writes. {_FUNCTION_ADVICE}",
    b"GGUF": f"a GGUF model. {_FUNCTION_ADVICE}",
    b"\x80": f"not a checkpoint but a plain pickle, and loading it can execute code. {_FUNCTION_ADVICE}",
    b"\x1f\x8b": "a gzip archive. Extract it, and pass the checkpoint or directory that it holds",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.uint8,
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)

StorageReader = Callable[[str], memoryview]


class TorchFile:
    """A parsed torch file. `contents` is the saved object, with Stubs for tensors, which are loaded lazily."""

    def __init__(self, file: BinaryIO) -> None:
        """`file` must stay open. Tensors that are never requested, such as optimizer state, are not read."""
        self._remaining_element_count = MAX_EXPANSION * _get_file_size(file)
        self.contents, read_storage = _parse_file(file)
        self._read_storage = cache(read_storage)

    def read_state_dict(self, saved: Any) -> dict[str, Tensor]:
        if not all(isinstance(name, str) for name in as_dict(saved)):
            raise InputError("the state dict has a key that is not a string")
        return {name: self._build_tensor(name, stub) for name, stub in as_dict(saved).items()}

    def _build_tensor(self, name: str, stub: Any) -> Tensor:
        match stub:
            case Stub(name="torch._utils._rebuild_parameter", args=(Stub() as inner, *_)):
                stub = inner
        match stub:
            case Stub(
                name="torch._utils._rebuild_tensor_v2",
                args=(
                    PersistentReference(("storage", storage_type, str(key), _, _, *view)),
                    offset,
                    tuple(shape),
                    tuple(strides),
                    _,
                    _,
                ),
            ) if get_qualified_name(storage_type) in _STORAGE_TYPES and not any(view):
                return self._create_view(
                    name,
                    self._read_storage(key),
                    _STORAGE_TYPES[get_qualified_name(storage_type)],
                    offset,
                    shape,
                    strides,
                )
        raise InputError(f"{quote_value(name)} is not a plain tensor: quantized and sparse ones are not supported")

    def _create_view(
        self,
        name: str,
        data: memoryview,
        dtype: torch.dtype,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Tensor:
        element_count = len(data) // dtype.itemsize
        is_in_range = len(shape) == len(strides) <= 8 and all(
            type(number) is int and 0 <= number <= element_count for number in (offset, *shape, *strides)
        )
        if not (
            is_in_range
            and 0 < math.prod(shape) <= min(element_count, self._remaining_element_count)
            and offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) < element_count
        ):
            raise InputError(
                f"the tensor {quote_value(name)} is empty or exceeds its storage of {element_count:,} elements"
            )
        self._remaining_element_count -= math.prod(shape)
        return torch.frombuffer(data, dtype=dtype, count=element_count).as_strided(shape, strides, offset)


def reject_pickled_module(value: Any) -> None:
    if "_modules" in get_attributes(value):
        raise InputError(
            "the file holds a pickled module, which cannot be loaded without executing its code. For a supported "
            f"library, save module.state_dict() instead. Otherwise: {EXPORT_ADVICE}"
        )


def _get_file_size(file: BinaryIO) -> int:
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(position)
    return size


def _parse_file(file: BinaryIO) -> tuple[Any, StorageReader]:
    signature = file.read(32)
    file.seek(0)
    if signature.startswith(b"PK"):
        return _parse_zip(file)
    if signature.startswith(b"\x80"):
        first_pickle = load_inert(file)
        if first_pickle == _LEGACY_MAGIC:
            return _parse_legacy(file)
        # RecTools' `save` pickles a model whose `fitted_checkpoint` attribute is a torch zip file.
        embedded_checkpoint = get_attributes(first_pickle).get("fitted_checkpoint")
        if isinstance(embedded_checkpoint, bytes) and embedded_checkpoint.startswith(b"PK"):
            return _parse_zip(io.BytesIO(embedded_checkpoint))
    for prefix, description in _OTHER_FORMATS_BY_SIGNATURE.items():
        if signature.startswith(prefix):
            raise InputError(f"the file is {description}")
    raise InputError(
        "the file is not a checkpoint: expected the output of torch.save or of a fitted RecTools model's save(), "
        "an ONNX or safetensors file, or a Hugging Face directory"
    )


@contextmanager
def _convert_zip_errors() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise InputError(f"the file is truncated or damaged ({quote_value(error)})") from None


def _parse_zip(file: BinaryIO) -> tuple[Any, StorageReader]:
    with _convert_zip_errors():
        archive = zipfile.ZipFile(file)
    members = {info.filename.split("/", 1)[-1]: info for info in archive.infolist()}
    if len(members) > MAX_MEMBERS or sum(info.file_size for info in members.values()) > MAX_EXPANSION * _get_file_size(
        file
    ):
        raise InputError(
            f"the archive has over {MAX_MEMBERS:,} members, or decompresses to over {MAX_EXPANSION} times its size"
        )
    if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in members.values()):
        raise InputError("the archive is damaged, or uses a compression method other than deflate")
    if not any(info.CRC for info in members.values()):
        # torch.serialization.set_crc32_options(False) writes 0 for every member. zipfile skips a missing checksum.
        for info in members.values():
            del info.CRC

    def read_member(name: str) -> bytearray:
        data = bytearray()
        if name in members:
            # Read in chunks, so that a member with an understated file_size is never fully decompressed.
            with _convert_zip_errors(), archive.open(members[name]) as member:
                while chunk := member.read(_CHUNK_BYTES):
                    data += chunk
        return data

    for name in sorted(_PROGRAM_FORMATS_BY_MEMBER.keys() & members.keys()):
        raise InputError(
            f"the file is {_PROGRAM_FORMATS_BY_MEMBER[name]}, and loading it can execute code. {EXPORT_ADVICE}"
        )
    if "data.pkl" not in members:
        raise InputError(
            "the zip file is not a checkpoint from torch.save: it has no data.pkl. If it is an archive of a model's "
            f"directory, extract it. Otherwise: {_FUNCTION_ADVICE}"
        )
    _require_little_endian(read_member("byteorder") in (b"", b"little"))
    return load_inert(io.BytesIO(read_member("data.pkl"))), lambda key: memoryview(read_member(f"data/{key}"))


def _parse_legacy(file: BinaryIO) -> tuple[Any, StorageReader]:
    """Parse the legacy format.

    It has pickles of the version, system info, contents and storage keys, then each storage, prefixed by its element
    count.
    """
    load_inert(file)
    _require_little_endian(as_dict(load_inert(file)).get("little_endian") is True)
    references: list[Any] = []
    contents, keys = load_inert(file, references), load_inert(file)
    element_sizes = {}
    for reference in references:
        match reference:
            case ("storage", storage_type, str(key), *_) if get_qualified_name(storage_type) in _STORAGE_TYPES:
                element_sizes[key] = _STORAGE_TYPES[get_qualified_name(storage_type)].itemsize
    if not (isinstance(keys, list) and all(isinstance(key, str) and key in element_sizes for key in keys)):
        raise InputError("the file is damaged, or contains an unsupported storage type")
    file_size, byte_ranges = _get_file_size(file), {}
    for key in keys:
        length = int.from_bytes(file.read(8), "little") * element_sizes[key]
        if file.tell() + length > file_size:
            raise InputError(f"the file is truncated or damaged: storage {quote_value(key)} extends past its end")
        byte_ranges[key] = file.tell(), length
        file.seek(length, io.SEEK_CUR)

    def read_storage(key: str) -> memoryview:
        start, length = byte_ranges.get(key, (0, 0))
        file.seek(start)
        return memoryview(bytearray(file.read(length)))

    return contents, read_storage


def _require_little_endian(is_little_endian: bool) -> None:
    if not is_little_endian:
        raise InputError("the file is damaged, or was saved on a big-endian machine")
