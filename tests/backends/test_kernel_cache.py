"""The cache of built kernels is private, and nothing that happens to it breaks a step."""

import os
import re
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gradtx._backends.cpu import build
from tests.helpers import flags_for_one_device

# The cache does not look inside a library, and this one is quick to build.
SOURCE = "int gradtx_handler(void) { return 7; }"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADTX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(monkeypatch):
    """Loads a kernel as a new process would, and says whether it had to be built."""
    builds, built = [], build._built
    monkeypatch.setattr(build, "_built", lambda *args: builds.append(args) or built(*args))
    monkeypatch.setattr(build.jax.ffi, "pycapsule", lambda handler: handler)

    def load(source=SOURCE):
        handlers, before = [], len(builds)
        monkeypatch.setattr(
            build.jax.ffi, "register_ffi_target", lambda _, handler, *rest: handlers.append(handler)
        )
        build._registered.__wrapped__(source, build.find_compiler())
        assert handlers[0]() == 7
        return "built" if len(builds) > before else "cached"

    return load


def test_a_kernel_is_built_once_into_a_private_folder(cache, load):
    assert [load(), load()] == ["built", "cached"]
    (library,) = cache.iterdir()
    assert [stat.S_IMODE(x.stat().st_mode) & 0o077 for x in (cache, library)] == [0, 0]


def test_other_source_or_flags_are_built_again(cache, load, monkeypatch):
    assert [load(), load(SOURCE + "\n")] == ["built", "built"]
    monkeypatch.setenv("CC", "cc -DOTHER")
    assert load() == "built"


def test_the_default_folder(tmp_path, load, monkeypatch):
    monkeypatch.delenv("GRADTX_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load()
    assert len(list(tmp_path.glob("gradtx/*.so"))) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-1] + bytes([x[-1] ^ 1])]
)
def test_a_damaged_library_is_built_again(cache, load, damage):
    load()
    (library,) = cache.iterdir()
    data = library.read_bytes()
    library.unlink()  # This process has it mapped, so it cannot be changed where it is.
    library.write_bytes(damage(data))
    assert [load(), load()] == ["built", "cached"]


def test_a_folder_that_others_can_write_is_not_used(cache, load):
    load()
    cache.chmod(0o777)
    assert [load(), load(SOURCE + "\n")] == ["built", "built"]
    assert len(list(cache.iterdir())) == 1


def test_a_folder_of_another_user_is_not_used(cache, load, monkeypatch):
    load()
    monkeypatch.setattr(os, "getuid", lambda: cache.stat().st_uid + 1)
    assert load() == "built"


def test_a_read_only_folder_is_read(cache, load, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    load()
    cache.chmod(0o500)
    if os.access(cache, os.W_OK):  # The superuser can write anyway.
        monkeypatch.setattr(build.tempfile, "mkstemp", refuse)
    assert [load(), load(SOURCE + "\n"), load(SOURCE + "\n")] == ["cached", "built", "built"]


def test_a_folder_that_is_removed_or_cannot_be_made(cache, load):
    load()
    shutil.rmtree(cache)
    assert [load(), load()] == ["built", "cached"]
    shutil.rmtree(cache)
    cache.write_text("A file is in its place.")
    assert [load(), load()] == ["built", "built"]


def test_two_threads_register_a_kernel_once_without_a_cache(cache, monkeypatch):
    cache.write_text("A file is in its place.")
    names, together = [], threading.Barrier(2)
    monkeypatch.setattr(build.jax.ffi, "register_ffi_target", lambda name, *_: names.append(name))

    def register(_):
        together.wait()
        return build.registered(SOURCE + "// For two threads.")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(register, range(2))) == 2 * names


@pytest.mark.sweep
def test_the_manual_loads_a_serialised_executable_in_a_new_process(tmp_path):
    root = Path(__file__).parents[2]
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs/fused.md").read_text(), re.DOTALL)
    saving, loading = (x for x in blocks if "serialize_executable" in x)
    imports = blocks[0]  # It also defines the train step.
    setup = imports + saving[: saving.index("with open")]
    check = "assert (params == 0.5).all() and 'gradtx_' in compiled.as_text()"
    environment = os.environ | {"PYTHONPATH": str(root), "XLA_FLAGS": flags_for_one_device()}
    for code in imports + saving, setup + loading + check:
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


STEP = """
import sys, gradtx, jax
tx, w = gradtx.chain(gradtx.fused(strict=True), gradtx.sgd(0.5, 0.5)), jax.numpy.ones(3)
traced = jax.jit(tx.step).trace(w, tx.init(w), w)
print(flush=True)
sys.stdin.read()
print(traced.lower().compile()(w, tx.init(w), w)[0])
"""


@pytest.mark.sweep
def test_two_processes_build_the_same_kernel_at_once(cache):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    both = [subprocess.Popen([sys.executable, "-c", STEP], cwd=root, **options) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.close()
    for process in both:
        with process:
            assert process.stdout.read() == "[0.5 0.5 0.5]\n"
    assert [x.suffix for x in cache.iterdir()] == [".so"]
