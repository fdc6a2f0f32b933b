"""Saving a state to one file, and loading it again."""

import os
import re
from pathlib import Path
from typing import Any

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import files, roles
from gradtx._checkpoint.exchange import exported, imported
from gradtx._checkpoint.float8 import tree_of_state, tree_to_load
from gradtx._checkpoint.index import StateIndex
from gradtx._checkpoint.reprs import rebuilt
from gradtx._checkpoint.shown import as_shown, view_like, view_of
from gradtx._checkpoint.view import StateView
from gradtx._spec.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._spec.errors import blaming
from gradtx._spec.trees import Tree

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
    tx: Any,
    state: PyTree,
    params: PyTree,
    notes: dict[str, str],
) -> None:
    """`save_state`, with further metadata."""
    file, tx = _as_path(path, caller), as_transform(tx, caller)
    with blaming(caller):
        view = view_of(tx, state, tree_of_state(tx, params, state))
        stages = roles.encode(roles.describe(view.index, view.replicas), view.index.trained)
        files.write(file, exported(view), {"optimizer": repr(tx), "stages": stages} | notes)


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
    return load("load_state", path, tx, params, like, partial)[0]


def load(
    caller: str, path: str | os.PathLike[str], tx: Any, params: PyTree, like: PyTree, partial: bool
) -> tuple[PyTree, dict[str, str]]:
    """`load_state`, with the file's metadata."""
    file, tx = _as_path(path, caller), as_transform(tx, caller)
    partial = check_argument(Flag, partial, f"{caller}: `partial`")
    failure = f"{caller}: cannot load {str(file)!r}"
    with blaming(failure):
        arrays, metadata = files.read(file)
    with blaming(caller):
        params = tree_to_load(tx, params, like, arrays)
        view = view_like(tx, params, like)
    with blaming(failure):
        origin = f"\nIt was saved from {metadata.get('optimizer', '')[:500]}."
        stages = _saved_stages(metadata, view, params)
        state = imported(view, dict(sorted(arrays.items())), stages, partial, origin)
        return as_shown(view, state, like), metadata


def _saved_stages(
    metadata: dict[str, str], view: StateView, params: PyTree
) -> list[roles.Role] | None:
    """The chain that wrote a file, as far as the file tells."""
    if "stages" in metadata:
        return roles.decode(metadata["stages"], view.index.trained)
    # Release 0.1.0 recorded only the `repr`.
    text, index = metadata.get("optimizer", ""), view.index
    if _without_addresses(text) != _without_addresses(repr(index.tx)):
        tx = rebuilt(text)
        if tx is None:
            return None
        try:
            index = StateIndex(tx, Tree(params))
        except (TypeError, ValueError):  # Its masks may not fit today's parameters.
            return None
    return roles.describe(index, None if index.program.replica_axes else 1)


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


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
