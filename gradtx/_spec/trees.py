"""A flat view of a pytree that is the same for dicts, Flax Linen, Flax NNX and Equinox."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtx._spec.arguments import PyTree
from gradtx._spec.compat import is_ref
from gradtx._spec.errors import Misuse, sentences
from gradtx._spec.rows import Rows

Keys = tuple[Any, ...]
"""The dict keys, indices and attribute names that lead to a position in a tree."""

_ARRAYS = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
_NNX_SHARDINGS = ("out_sharding", "sharding_names", "optimizer_sharding")


class Tree:
    """The positions of a pytree. `None`, `Rows` and a Flax box each take one position."""

    def __init__(self, tree: PyTree) -> None:
        self.source = tree
        self.structure: Any
        self.nodes, self.structure = jax.tree.flatten(tree, is_leaf=_is_position)
        self.values = [unbox(node) for node in self.nodes]

    @functools.cached_property
    def keys(self) -> list[Keys]:
        return list(_keys(self.source))

    @functools.cached_property
    def paths(self) -> list[str]:
        return ["/".join(map(str, keys)) for keys in self.keys]

    @property
    def has_holes(self) -> bool:
        """Whether Optax's `masked` or `partition` has hidden some of the model's leaves."""
        return any(map(is_hole, self.nodes))

    def split(self, other: PyTree, what: str) -> list[Any]:
        """What `other` holds at each position. A `None` in it stands for a whole subtree."""
        try:
            return list(self.structure.flatten_up_to(other))
        except (ValueError, TypeError):
            theirs = Tree(other)
        found = dict(zip(theirs.keys, theirs.nodes, strict=True))
        nodes, missing, used = [], [], set()
        for keys, path, value in zip(self.keys, self.paths, self.values, strict=True):
            above = longest_prefix(keys, found)
            if above is not None and (above == keys or found[above] is None):
                used.add(above)
            elif is_array(value):
                missing.append(path)
            nodes.append(found.get(keys))
        extra = [
            path
            for keys, path, value in zip(theirs.keys, theirs.paths, theirs.values, strict=True)
            if keys not in used and value is not None
        ]
        if missing or extra:
            raise Misuse(
                f"{what} and the parameters have different structures."
                + sentences({"Missing:": missing, "Unexpected:": extra})
            )
        return nodes

    def join(self, nodes: Sequence[Any]) -> PyTree:
        # Optax marks masked-out leaves with an empty tuple, and expects to get it back.
        return self.structure.unflatten(
            [old if is_hole(old) else new for old, new in zip(self.nodes, nodes, strict=True)]
        )

    def updated(self, values: Sequence[Any]) -> PyTree:
        """`like`, except that a mutable leaf stays in its place and is assigned its new value."""
        nodes = []
        for node, value in zip(self.nodes, values, strict=True):
            refs = [x for x in jax.tree.leaves(node) if is_mutable(x)]
            if refs:
                refs[0][...] = value
            nodes.append(node if refs else rebox(node, value))
        return self.join(nodes)

    def like(self, values: Sequence[Any]) -> PyTree:
        """A tree of this structure, boxes included, that holds `values`."""
        return self.join([rebox(*pair) for pair in zip(self.nodes, values, strict=True)])


def longest_prefix(keys: Keys, among: dict[Any, Any]) -> Keys | None:
    return next((keys[:n] for n in range(len(keys), -1, -1) if keys[:n] in among), None)


def parameter_of(state: Tree, params: Tree) -> list[int | None]:
    """For each array in foreign state, the parameter with its shape and the end of its path."""
    positions: dict[Any, int] = {keys[::-1]: i for i, keys in enumerate(params.keys)}
    shapes = [getattr(x, "shape", None) for x in params.values]
    found = [positions.get(longest_prefix(keys[::-1], positions)) for keys in state.keys]
    return [
        i if i is not None and is_array(x) and x.shape == shapes[i] else None
        for i, x in zip(found, state.values, strict=True)
    ]


def is_mutable(x: object) -> bool:
    """Whether `x` is a `jax.Ref`, or an NNX variable that is a leaf like one, as under hijax."""
    if is_concrete(type(x)):
        return False
    if is_ref(x):
        return True
    return not is_array(x) and hasattr(x, "get_metadata") and jax.tree_util.all_leaves([x])


def is_concrete(kind: type) -> bool:
    """Whether it is the class of arrays outside `jit`. Asking an instance takes longer."""
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def unbox(node: Any) -> Any:
    if is_concrete(type(node)):
        return node
    if is_mutable(node):
        return node[...]
    if isinstance(node, jax.Array):
        return node
    return unbox(_open(node)[0][0]) if _is_box(node) else node


def rebox(node: object, value: object) -> Any:
    """`value` in a box like `node`, if `node` is one."""
    if isinstance(node, jax.Array) or not _is_box(node):
        return value
    (content,), structure = _open(node)
    return structure.unflatten([rebox(content, value)])


def partitioned_like(node: object, value: object, axes: int) -> Any:
    """`value` in a box like `node` if that names a sharding, of which the first `axes` stay."""
    metadata = node.get_metadata() if _is_box(node) and hasattr(node, "get_metadata") else None
    if isinstance(metadata, Mapping):
        names = {key: metadata[key] for key in _NNX_SHARDINGS if metadata.get(key)}
    else:
        names = {"names": node.names} if _is_box(node) and hasattr(node, "names") else {}
    if not names:
        return value
    kept = {
        key: tuple(a if i < axes else None for i, a in enumerate(x)) for key, x in names.items()
    }
    box = rebox(node, value)
    return box if kept == names else box.replace(value=_open(box)[0][0], **kept)


def is_array(x: object) -> bool:
    return isinstance(x, _ARRAYS)


def dtype_of(x: Any) -> np.dtype | None:
    """The dtype of a floating or complex value. `None` for all else, which is never trained."""
    if isinstance(x, float | complex):
        return jnp.result_type(x)
    if is_array(x) and _is_inexact(x.dtype):
        return x.dtype if isinstance(x, jax.Array) else jax.dtypes.canonicalize_dtype(x.dtype)
    return None


def is_narrow(x: object) -> bool:
    """Whether `x` is an array of floats with fewer bits than float32."""
    dtype = dtype_of(x)
    return dtype is not None and dtype.itemsize < 4


@functools.cache
def _is_inexact(dtype: DTypeLike) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def _is_wrapping(x: Any) -> bool:
    """Whether `x` is like Linen's `Partitioned` or NNX's `Variable`, which wrap one value."""
    if (
        type(x) is dict
        or is_concrete(type(x))
        or not (hasattr(type(x), "unbox") or hasattr(type(x), "get_metadata"))
    ):
        return False
    content = _open(x)[0]
    return len(content) == 1 and content[0] is not x


def _is_box(x: object) -> bool:
    """Whether `x` wraps one leaf. What wraps a whole tree is a container like any other."""
    if not _is_wrapping(x):
        return False
    content = _open(x)[0][0]
    return _is_position(content) or jax.tree_util.all_leaves([content])


def _keys(tree: PyTree) -> Iterator[Keys]:
    flat, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda x: _is_wrapping(x) or _is_position(x))
    for path, node in flat:
        keys = tuple(map(_plain_key, path))
        if _is_wrapping(node) and not _is_box(node):
            # NNX strips it for `update`, so it has no key.
            yield from (keys + inner for inner in _keys(_open(node)[0][0]))
        else:
            yield keys


def _open(box: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(box, is_leaf=lambda x: x is not box)


def is_hole(x: object) -> bool:
    """Whether `x` is an empty tuple, such as Optax's `MaskedNode` and `EmptyState`."""
    return isinstance(x, tuple) and not x


def _is_position(x: object) -> bool:
    return x is None or isinstance(x, jax.Array | Rows) or is_hole(x) or _is_box(x)


def _plain_key(key: object) -> Any:
    for name in "key", "idx", "name":
        if hasattr(key, name):
            return getattr(key, name)
    return key
