"""Saving a state to one file, and loading it again."""

import os
from pathlib import Path

from gradtx._core.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._core.chain import as_transform
from gradtx._core.errors import blaming
from gradtx._core.transform import Transform
from gradtx._state import files
from gradtx._state.exchange import exported, imported
from gradtx._state.frames import Frame


def save_state(path: str | os.PathLike[str], tx: Transform, state: PyTree, params: PyTree) -> None:
    """Writes the arrays of `export_state` to one safetensors file. The parameters are not saved.

    If the process is killed or the disk fills up midway, an earlier file at `path` stays whole.

    Args:
        state: It may have a leading replica axis, or come from `shard_map`.
        params: One copy of the parameters. Only their shapes and dtypes are read.
    """
    file, tx = _as_path(path, "save_state"), as_transform(tx, "save_state")
    with blaming("save_state"):
        files.write(file, exported(tx, state, params), repr(tx))


def load_state(
    path: str | os.PathLike[str],
    tx: Transform,
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
) -> PyTree:
    """The state of `tx` from a file of `save_state`. The other arguments are `import_state`'s.

    Raises:
        ValueError: The file is empty, truncated, altered, foreign or of a newer version, or it
            does not fit the optimizer and the parameters.
    """
    file, tx = _as_path(path, "load_state"), as_transform(tx, "load_state")
    partial = check_argument(Flag, partial, "load_state: `partial`")
    with blaming("load_state"):
        frame = Frame.like(tx, params, like)
    with blaming(f"load_state: cannot load {str(file)!r}"):
        arrays, optimizer = files.read(file)
        return imported(frame, arrays, partial, f"\nIt was saved from {optimizer[:500]}.")


def _as_path(path: str | os.PathLike[str], caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(f"{caller}: the first argument", "a path", path)
    if "://" in os.fspath(path):
        raise ValueError(f"{caller}: {path!r} is not a local path. For a bucket, use Orbax.")
    return Path(path).expanduser()
