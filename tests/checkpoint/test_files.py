"""The checkpoint file: its format, damage to it, and failures while it is written."""

import errno
import json
import os
import re
import signal
import stat
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import gradtx
from gradtx import load_state, save_state
from tests.fixtures import record_checkpoint as fixture
from tests.helpers import assert_close, assert_same_bits
from tests.versions import enable_x64

TX, PARAMS = gradtx.adam(0.1), {"w": jnp.arange(3.0)}


@pytest.fixture(scope="module")
def state():
    return jax.jit(TX.update)(PARAMS, TX.init(PARAMS))[1]


@pytest.fixture
def path(tmp_path, state):
    save_state(tmp_path / "state.safetensors", TX, state, PARAMS)
    return tmp_path / "state.safetensors"


def with_header(data, edit):
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    edit(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + length :]


def test_it_is_safetensors_with_the_documented_metadata(path, state):
    arrays = safetensors.numpy.load_file(path)
    exported = gradtx.export_state(TX, state, PARAMS)
    description = exported.pop("#stages").tobytes().decode()
    assert_same_bits(arrays, exported)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    checksum = metadata.pop("checksum")
    stages = metadata["stages"]
    assert stages == description
    assert [stage["name"] for stage in json.loads(stages)["stages"]] == ["adam", "learning_rate"]
    expected = {"format": "gradtx-state", "version": "1", "optimizer": repr(TX), "stages": stages}
    assert metadata == expected
    entries = {k: [x.dtype.name, x.shape, zlib.crc32(x.tobytes())] for k, x in arrays.items()}
    text = json.dumps([metadata, entries], sort_keys=True, separators=(",", ":"))
    assert int(checksum, 16) == zlib.crc32(text.encode())


def test_version_1_still_opens_and_trains_on():
    record = json.loads((fixture.HERE / "state_v1.json").read_text())
    models, structure = jax.tree.flatten(fixture.tree(0))

    def tree(values):
        pairs = zip(values, models, strict=True)
        return structure.unflatten([np.array(v, x.dtype).reshape(x.shape) for v, x in pairs])

    params = tree(record["params"])
    state = load_state(fixture.HERE / "state_v1.safetensors", fixture.TX, params)
    assert fixture.layout(state) == fixture.layout(fixture.TX.init(params)) == record["layout"]
    assert fixture.values(state) == record["state"]
    new, _ = jax.jit(fixture.TX.step)(fixture.tree(4), state, params)

    def wide(tree):  # The others depend on rounding noise, which is no part of the format.
        return [x for x in jax.tree.leaves(tree) if x.dtype == np.float32]

    assert_close(wide(new), wide(tree(record["next_params"])), 1e-6)


def test_every_dtype_keeps_its_bits(tmp_path):
    names = "bool int8 uint16 int64 float8_e4m3fn bfloat16 float16 float64 complex64 complex128"
    noise = np.random.default_rng(0).integers(0, 256, 96, np.uint8)
    noise[:8] = 255  # A NaN with a payload.
    arrays = {k: (noise % 2 if k == "bool" else noise).view(jnp.dtype(k)) for k in names.split()}
    arrays |= {"scalar": np.array(1j), "empty": np.zeros((0, 3)), "strided": noise[::2]}
    tx = gradtx.GradientTransformation(lambda _: arrays, lambda g, state, params: (g, state))
    with enable_x64():
        save_state(tmp_path / "state", tx, arrays, PARAMS)
        assert_same_bits(load_state(tmp_path / "state", tx, PARAMS), arrays)


def test_every_truncation_is_reported(path):
    data = path.read_bytes()
    for size in [*range(12), *range(12, len(data), 29), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="it is truncated" if size else "it is empty"):
            load_state(path, TX, PARAMS)


def test_every_altered_byte_is_reported(path):
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(ValueError, match="it is (altered|truncated|not a gradtx)|newer format"):
            load_state(path, TX, PARAMS)


def entry(**changes):
    return lambda data: with_header(data, lambda header: header["adam/mu/w"].update(changes))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:-1] + b"\x7f", "altered: its checksum"),
        (lambda data: data + b"\0", "altered: its header does not fit"),
        (lambda data: data.replace(b"adam/mu", b"adam/xu"), "altered: its checksum"),
        (entry(dtype="I32"), "altered: its checksum"),
        (entry(shape=[10**6, 10**6]), "altered"),
        (entry(shape=[10**9], data_offsets=[0, 4 * 10**9]), "truncated"),
        (entry(data_offsets=None), "altered"),
        (lambda data: struct.pack("<Q", 2**62) + data[8:], "claims a"),
        (lambda data: struct.pack("<Q", 10**8) + data[8:], "truncated"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "newer format version 2"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a gradtx checkpoint, though"),
        (lambda data: b"PK\x03\x04" + bytes(100), "not a gradtx checkpoint, nor"),
    ],
)
def test_damage_is_named_and_allocates_nothing(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"state.safetensors.*{message}"):
            load_state(path, TX, PARAMS)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


OURS = b'{"__metadata__":{"format":"gradtx-state","version":"1"}'


@pytest.mark.parametrize(
    "start, junk, end",
    [
        (b'{"a":[', b"[],", b"[]]}"),
        (OURS + b',"a":[', b"{},", b"{}]}"),
        (OURS, b',"%x":{}', b"}"),
        (OURS[:-1], b',"%x":""', b"}}"),
        (OURS + b',"a":{"dtype":"F32","data_offsets":[0,0],"shape":[', b"999,", b"0]}}"),
    ],
    ids=["foreign", "nested", "entries", "metadata", "axes"],
)
def test_a_header_of_junk_is_refused_without_being_parsed(path, start, junk, end):
    text = start + b"".join(junk.replace(b"%x", b"%x" % i) for i in range(100_000)) + end
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="it is (altered|not a gradtx checkpoint)"):
            load_state(path, TX, PARAMS)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(text)
    finally:
        tracemalloc.stop()


def test_a_mismatch_names_the_optimizer_that_saved(path):
    with pytest.raises(ValueError, match=r"(?s)algorithm.*saved from adam\(learning_rate=0.1\)"):
        load_state(path, gradtx.amsgrad(0.1), PARAMS)


WRITER = """
import pathlib, resource, signal, sys
import numpy as np
import gradtx

tx, params = gradtx.GradientTransformation(lambda p: p, print), np.ones(10**5, np.float32)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**4, 10**4))
try:
    gradtx.save_state(sys.argv[1], tx, params, params)
except OSError as error:
    print(error, sorted(pathlib.Path(sys.argv[1]).parent.iterdir()), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The same limit now kills.
gradtx.save_state(sys.argv[1], tx, params, params)
"""


@pytest.mark.sweep
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_full_disk_or_a_kill_leaves_the_old_file(path):
    before = path.read_bytes()
    done = subprocess.run([sys.executable, "-Bc", WRITER, path], capture_output=True, text=True)
    assert "which is unchanged" in done.stdout and done.stdout.endswith(f" {[path]}\n"), done.stderr
    assert done.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before
    (litter,) = set(path.parent.iterdir()) - {path}
    assert re.fullmatch(r"\.state\.safetensors\.\w+\.tmp", litter.name)


def test_an_interrupt_leaves_nothing_behind(path, state, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_state(path, TX, TX.init(PARAMS), PARAMS)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_paths(path, state):
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    (link := path.with_name("latest")).symlink_to(path)
    path.chmod(0o640)
    save_state(str(link), TX, TX.init(PARAMS), PARAMS)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same_bits(load_state(path, TX, PARAMS), TX.init(PARAMS))
    save_state(deep := path.parent / "new" / "é 1" / "state", TX, state, PARAMS)
    assert_same_bits(load_state(deep, TX, PARAMS), state)
    with pytest.raises(ValueError, match="not a regular file"):
        save_state(path.parent, TX, state, PARAMS)
    with pytest.raises(ValueError, match="not a gradtx checkpoint"):
        load_state(path.parent, TX, PARAMS)
    with pytest.raises(FileNotFoundError):
        load_state(path.with_name("absent"), TX, PARAMS)
    with pytest.raises(TypeError, match="must be a path"):
        save_state(TX, state, PARAMS, path)


def test_an_optimizer_without_state(tmp_path):
    save_state(tmp_path / "state", gradtx.identity(), {}, PARAMS)
    assert load_state(tmp_path / "state", gradtx.identity(), PARAMS) == {}


@pytest.mark.parametrize(
    "remote",
    ["gs://b/run/s", Path("gs://b/run") / "s", Path("s3://b/s").absolute, Path("store://b/s")],
)
def test_a_bucket_is_refused(remote, state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remote = remote() if callable(remote) else remote
    with pytest.raises(ValueError, match="not a local path.*Orbax"):
        save_state(remote, TX, state, PARAMS)
    with pytest.raises(ValueError, match="not a local path.*Orbax"):
        load_state(remote, TX, PARAMS)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_local_folder_that_is_named_like_a_bucket_can_be_read(path, state, monkeypatch):
    monkeypatch.chdir(path.parent)
    Path("gs:").mkdir()
    path.rename("gs:/s")
    assert_same_bits(load_state(Path("gs://s"), TX, PARAMS), state)
    save_state(local := Path("store:/s").absolute(), TX, state, PARAMS)
    assert_same_bits(load_state(local, TX, PARAMS), state)


def failing(code, only_folders=False):
    def call(target, *args, **kwargs):
        if not only_folders or stat.S_ISDIR(os.fstat(target).st_mode):
            raise OSError(code, os.strerror(code))

    return call


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name, call",
    [
        ("chmod", failing(errno.EPERM)),
        ("chmod", failing(errno.ENOTSUP)),
        ("fsync", failing(errno.EINVAL, only_folders=True)),
        ("fsync", failing(errno.ENOSYS)),
    ],
)
def test_a_file_system_may_lack_a_call(path, name, call, monkeypatch):
    path.chmod(0o600)
    monkeypatch.setattr(os, name, call)
    save_state(path, TX, TX.init(PARAMS), PARAMS)
    assert_same_bits(load_state(path, TX, PARAMS), TX.init(PARAMS))
    assert list(path.parent.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600


def test_a_failed_flush_is_an_error(path, state, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="which is unchanged"):
        save_state(path, TX, TX.init(PARAMS), PARAMS)
    assert_same_bits(load_state(path, TX, PARAMS), state)
    monkeypatch.setattr(os, "fsync", failing(errno.EIO, only_folders=True))
    with pytest.raises(OSError, match="has the new state, but"):
        save_state(path, TX, TX.init(PARAMS), PARAMS)
    assert_same_bits(load_state(path, TX, PARAMS), TX.init(PARAMS))
