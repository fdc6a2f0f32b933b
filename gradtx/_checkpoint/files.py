"""The checkpoint file: safetensors with a version and a checksum, replaced atomically."""

import concurrent.futures
import contextlib
import errno
import json
import math
import os
import re
import stat
import struct
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx._spec.errors import Misuse

FORMAT, VERSION = "gradtx-state", 1

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": jnp.dtype("bfloat16"),
    "C64": np.dtype("complex64"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# How a file system says that it does not have a call, or not for this kind of file.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF}
_MAX_HEADER = 100_000_000  # The limit of safetensors itself.
_ALIGNMENT = 64  # At which JAX takes over host memory without copying it.
_BATCHES = 64
_CHUNK = 2**20  # Still in the cache when its checksum is taken.

# The outline of a header. Parsing arbitrary JSON can take 30 times its size in memory.
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_NUMBERS = r"\[\s*+(?:\d++\s*+,?\s*+){0,64}+\]"
_FIELD = rf'"(?:dtype|shape|data_offsets)"\s*+:\s*+(?:{_STRING}|{_NUMBERS})\s*+,?\s*+'
_ARRAY = rf"{_STRING}\s*+:\s*+\{{\s*+(?:{_FIELD}){{3}}\}}"
_NOTE = rf"{_STRING}\s*+:\s*+{_STRING}\s*+,?\s*+"
_METADATA = rf'"__metadata__"\s*+:\s*+\{{\s*+(?:{_NOTE}){{0,1000}}+\}}'
_ARRAYS = rf"(?:\s*+{_ARRAY}\s*+,?)*+"
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())
_OUTLINE = re.compile(rf"\{{{_ARRAYS}\s*+{_METADATA}\s*+,?{_ARRAYS}\s*+\}}\s*+".encode())


def write(path: Path, arrays: dict[str, np.ndarray], notes: dict[str, str]) -> None:
    """Replaces `path` in one step, once the new file is whole and on the disk."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise Misuse(f"{str(path)!r} exists and is not a regular file.")
    if path.exists() and _is_someone_elses(path):
        raise Misuse(
            f"{str(path)!r} exists and is not a gradtx checkpoint, so it is not replaced. Choose "
            "another path, or delete that file."
        )
    raw = {name: x.dtype.name for name, x in arrays.items() if x.dtype not in _DTYPES.values()}
    arrays = arrays | {
        k: _bytes(arrays[k]).reshape(*arrays[k].shape, arrays[k].itemsize) for k in raw
    }
    metadata = {"format": FORMAT, "version": str(VERSION), **notes}
    metadata |= {"dtypes": json.dumps(raw)} if raw else {}
    sums = _in_parallel(lambda name: zlib.crc32(_bytes(arrays[name])), arrays)
    metadata["checksum"] = _checksum(metadata, arrays, sums)

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        _write_new(draft, arrays, metadata, path.stat().st_mode if path.exists() else None)
        draft.replace(path)
    except OSError as error:
        message = f"Could not write {str(path)!r}, which is unchanged: {error.strerror or error}"
        raise OSError(error.errno, message) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    if os.name == "posix":
        _flush_folder(path)


def _is_someone_elses(path: Path) -> bool:
    """Whether it has contents, and its header lacks our mark. A damaged checkpoint has it."""
    with path.open("rb") as file:
        length = int.from_bytes(prefix := file.read(8), "little")
        return bool(prefix) and not _MARK.search(file.read(length if length <= _MAX_HEADER else 0))


def _write_new(
    path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str], mode: int | None
) -> None:
    """Writes the format itself, as the library goes through a temporary file of its own naming."""
    # With the widest elements first, every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header, end = dict[str, Any](__metadata__=metadata), 0
    for name in names:
        x, start = arrays[name], end
        end += x.nbytes
        header[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise Misuse(f"the names of {len(names):,} entries do not fit in one file. Use Orbax.")

    permissions = 0o666 if mode is None else stat.S_IMODE(mode)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(_bytes(arrays[name]))
        file.flush()
        _flush(file.fileno())
    if mode is not None:
        # This adds what the umask took away. Some file systems have no modes, and refuse.
        with contextlib.suppress(OSError):
            path.chmod(permissions)


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays of an intact file, and its metadata."""
    import safetensors

    if not stat.S_ISREG(path.stat().st_mode):
        raise Misuse("it is not a gradtx checkpoint, which is one regular file.")
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        header, start = _header(file, size), file.tell()
        metadata = _metadata(header.pop("__metadata__", None))
        try:
            end = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
            if end > size:
                raise Misuse(f"it is truncated: it has {size:,} bytes of the {end:,} it lists.")
            with safetensors.safe_open(path, "numpy"):
                pass  # It has checked that the shapes fill the file exactly, so they are safe.
            arrays = {k: _empty(x["shape"], _DTYPES[x["dtype"]]) for k, x in header.items()}
        except Misuse:
            raise
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise Misuse(f"it is altered: its header does not fit its data ({error}).") from None

        lock = threading.Lock()

        def fill(name: str) -> int:
            return _fill(file, lock, _bytes(arrays[name]), start + header[name]["data_offsets"][0])

        sums = _in_parallel(fill, arrays)
    if metadata.pop("checksum", None) != _checksum(metadata, arrays, sums):
        raise Misuse("it is altered: its checksum does not match its contents.")
    try:
        for name, dtype in json.loads(metadata.get("dtypes", "{}")).items():
            arrays[name] = arrays[name].view(jnp.dtype(dtype)).squeeze(-1)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Misuse(f"it is altered: its list of dtypes is not valid ({error}).") from None
    return arrays, metadata


def _header(file: Any, size: int) -> dict[str, Any]:
    prefix = file.read(9)
    if not prefix:
        raise Misuse("it is empty.")
    if len(prefix) < 9:
        raise Misuse(f"it is truncated, or not a gradtx checkpoint: it has only {size} bytes.")
    if prefix[8:] != b"{":
        raise Misuse("it is not a gradtx checkpoint, nor any safetensors file.")
    (length,) = struct.unpack_from("<Q", prefix)
    if not 0 < length <= _MAX_HEADER:
        raise Misuse(
            f"it is altered, or not a gradtx checkpoint: it claims a {length:,}-byte header."
        )
    if 8 + length > size:
        raise Misuse(f"it is truncated: it has {size:,} bytes, and its header takes {length:,}.")
    text = b"{" + file.read(length - 1)
    if FORMAT.encode() not in text:
        raise Misuse("it is not a gradtx checkpoint, though it starts like a safetensors file.")
    if not _OUTLINE.fullmatch(text):
        raise Misuse("it is altered: its header is not a list of arrays and metadata.")
    try:
        return dict(json.loads(text.decode()))
    except ValueError:
        raise Misuse("it is altered: its header is not valid JSON.") from None


def _metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise Misuse("it is not a gradtx checkpoint, though it is a safetensors file.")
    version = str(metadata.get("version"))
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise Misuse(
            f"it has the newer format version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade gradtx."
        )
    return metadata


def _checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray], sums: dict[str, int]) -> str:
    entries = {name: [x.dtype.name, x.shape, sums[name]] for name, x in arrays.items()}
    text = json.dumps([metadata, entries], sort_keys=True, separators=(",", ":"))
    return f"{zlib.crc32(text.encode()):08x}"


def _fill(file: Any, lock: threading.Lock, target: Any, offset: int) -> int:
    """Reads `target` from `offset`, and returns its CRC-32."""
    done = crc = 0
    while done < len(target):
        chunk = target[done : done + _CHUNK]
        with lock:
            file.seek(offset + done)
            count = file.readinto(chunk)
        if not count:
            raise Misuse("it was truncated while it was being read.")
        done, crc = done + count, zlib.crc32(chunk[:count], crc)
    return crc


def _empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _bytes(x: np.ndarray) -> Any:
    return x.reshape(-1).view(np.uint8)


def _in_parallel(f: Callable[[str], int], names: Iterable[str]) -> dict[str, int]:
    """`f` of each name, in a few batches: a task for each small array costs more than it saves."""
    names = list(names)
    batches = [names[i::_BATCHES] for i in range(min(len(names), _BATCHES))]
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        done = pool.map(lambda batch: {name: f(name) for name in batch}, batches)
        return {name: result for batch in done for name, result in batch.items()}


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _flush_folder(path: Path) -> None:
    """Makes the renaming last."""
    try:
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)
    except PermissionError:
        pass  # A folder may be writable without being readable.
    except OSError as error:
        message = (
            f"{str(path)!r} has the new state, but may lose it in a power cut, because its folder "
            f"could not be flushed: {error.strerror or error}. Save it again, or to another disk."
        )
        raise OSError(error.errno, message) from None
