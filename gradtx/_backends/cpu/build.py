"""Building C with the system's compiler, and keeping the libraries in the user's cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gradtx._backends.kernel import Unfusable

NO_COMPILER = "there is no working C compiler"

_HERE = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O3", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing"]
# These allow vector instructions and fused products, but keep NaN, infinity and the order of sums.
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_SECONDS = 300
# XLA refuses a second library under one name, which two threads could otherwise each build.
_REGISTERING = threading.Lock()


class Compiler(NamedTuple):
    command: tuple[str, ...]
    fingerprint: str
    """Its predefined macros, which tell its version and what this processor can do."""


def find_compiler() -> Compiler:
    """The compiler that `CC` names, or else `cc`."""
    found = _probe(os.environ.get("CC") or "cc", os.environ.get("PATH"))
    if found is None:
        raise Unfusable(NO_COMPILER)
    return found


@functools.cache
def _probe(name: str, search_path: str | None) -> Compiler | None:
    if os.name != "posix":
        return None
    # Compilers differ in which of these they know. GCC's scheduler gains about a twentieth.
    scheduled = ["-march=native", "-fschedule-insns", "-fsched-pressure"]
    for target in scheduled, ["-march=native"], ["-mcpu=native"], []:
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            command = (*shlex.split(name), *_FLAGS, *target)
            macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
            if "__GNUC__" in macros:  # Clang defines it too.
                return Compiler(command, "".join(sorted(macros.splitlines())))
    return None


def registered(source: str) -> str:
    """The name under which XLA knows the kernel, which is built if it is not in the cache."""
    with _REGISTERING:
        return _registered(source, find_compiler())


@functools.cache
def _registered(source: str, compiler: Compiler) -> str:
    headers = [*sorted(_HERE.glob("*.h")), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")]
    parts = [source, *compiler.command, compiler.fingerprint, *map(Path.read_text, headers)]
    key = _digest("\0".join(parts).encode())
    try:
        library = _cached(key) or _built(source, compiler, key)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or str(error)).strip()[-300:]
        raise Unfusable(f"{NO_COMPILER}: building a kernel failed with {said!r}") from None
    jax.ffi.register_ffi_target(f"gradtx_{key}", jax.ffi.pycapsule(library.gradtx_handler), "cpu")
    return f"gradtx_{key}"


def _cached(key: str) -> ctypes.CDLL | None:
    # Loading a damaged library can crash the process, so each has its checksum in its name.
    folder = _cache_folder()
    for path in folder.glob(f"{key}-*.so") if folder else ():
        with contextlib.suppress(OSError):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
            path.unlink()
    return None


def _built(source: str, compiler: Compiler, key: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="gradtx-") as scratch:
        code, library = Path(scratch, "kernel.c"), Path(scratch, f"{key}.so")
        code.write_text(source)
        includes = f"-I{_HERE}", f"-I{jax.ffi.include_dir()}"
        _run([*compiler.command, *includes, str(code), "-o", str(library), "-lm"])
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            _store(key, library.read_bytes())
        return _cached(key) or ctypes.CDLL(str(library))


def _store(key: str, data: bytes) -> None:
    """Another process sees the whole file or none of it."""
    if folder := _cache_folder():
        descriptor, draft = tempfile.mkstemp(suffix=".tmp", dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, folder / f"{key}-{_digest(data)}.so")
        finally:
            Path(draft).unlink(missing_ok=True)


def _cache_folder() -> Path | None:
    """The cache, unless it cannot be made, or someone else could put code into it."""
    try:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("GRADTX_CACHE_DIR") or Path(base, "gradtx")).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_private else None


def _run(command: list[str]) -> str:
    options: dict[str, Any] = {"capture_output": True, "text": True, "timeout": _SECONDS}
    return str(subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options).stdout)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
