"""Saving a state to one file, and loading it again."""

import os
import re
from pathlib import Path

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import files, old_chains
from gradtx._checkpoint.checkpoint import read_arrays
from gradtx._checkpoint.exchange import exported
from gradtx._checkpoint.float8 import tree_to_load
from gradtx._checkpoint.restore import Options, restore
from gradtx._checkpoint.table import StateTable
from gradtx._spec.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._spec.errors import blaming

_REMOTE = re.compile(r"(gs|gcs|s3a?|r2|az|abfss?|wasbs?|adl|oss|hdfs|hf|s?ftp|https?|file):", re.I)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:")


def save_state(path: str | os.PathLike[str], tx: Transform, state: PyTree, params: PyTree) -> None:
    """Writes the arrays of `export_state` to one safetensors file. The parameters are not saved.

    If the process is killed or the disk fills up midway, an earlier file at `path` stays whole.

    Args:
        state: It may have a leading replica axis, or come from `shard_map`.
        params: One copy of the parameters. Only their shapes and dtypes are read. For a Flax
            `TrainState`, pass its `params`, with any float8 statistics.
    """
    save("save_state", path, tx, state, params, {})


def save(
    caller: str,
    path: str | os.PathLike[str],
    tx: Transform,
    state: PyTree,
    params: PyTree,
    notes: dict[str, str],
) -> None:
    """`save_state`, with further metadata."""
    file, tx = _as_path(path, caller), as_transform(tx, caller)
    with blaming(caller):
        arrays, stages = exported(tx, state, params)
        files.write(file, arrays, {"optimizer": repr(tx), "stages": stages} | notes)


def load_state(
    path: str | os.PathLike[str],
    tx: Transform,
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
    *,
    saved_from: Transform | None = None,
) -> PyTree:
    """The state of `tx` from a file of `save_state`. The other arguments are `import_state`'s.

    Raises:
        ValueError: The file is empty, truncated, altered, foreign or of a newer version, or it
            does not fit the optimizer and the parameters.
    """
    return load("load_state", path, tx, params, like, partial, saved_from)[0]


def load(
    caller: str,
    path: str | os.PathLike[str],
    tx: Transform,
    params: PyTree,
    like: PyTree,
    partial: bool,
    saved_from: Transform | None,
) -> tuple[PyTree, dict[str, str]]:
    """`load_state`, with the file's metadata."""
    file, tx = _as_path(path, caller), as_transform(tx, caller)
    partial = check_argument(Flag, partial, f"{caller}: `partial`")
    failure = f"{caller}: cannot load {str(file)!r}"
    with blaming(failure):
        arrays, metadata = files.read(file)
    with blaming(caller):
        table = StateTable(tx, tree_to_load(tx, params, like, arrays), like)
    with blaming(failure):
        optimizer = metadata.get("optimizer", "")
        if "stages" not in metadata and saved_from is None:
            old_chains.check_unedited(optimizer, tx)
            saved_from = tx
        saved = read_arrays(dict(sorted(arrays.items())), table, metadata.get("stages"), saved_from)
        saved = saved._replace(advice=f"It was saved from {optimizer[:500]}. {saved.advice}")
        return restore(saved, table, Options(partial))[0], metadata


def _as_path(path: str | os.PathLike[str], caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(f"{caller}: the first argument", "a path", path)
    # `Path` has turned "gs://bucket" into "gs:/bucket", and `absolute` may have put more in front.
    file = Path(path).expanduser()
    if caller.startswith("load") and file.is_file():
        return file
    folders = file.parts[:-1]
    has_scheme = "://" in os.fspath(path) or any(map(_SCHEME.fullmatch, folders[:1]))
    if has_scheme or any(map(_REMOTE.fullmatch, folders)):
        raise ValueError(
            f"{caller}: {path!r} is not a local path. For a bucket, use Orbax. For a local folder, "
            "choose a name that does not end in a colon."
        )
    return file
