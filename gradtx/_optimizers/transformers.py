"""Finding the hidden matrices of a Flax or Equinox model, from its names, shapes and layers."""

import collections
import itertools
import re
from collections.abc import Mapping
from typing import Any

from gradtx._optimizers.matrices import MatrixAxes, MatrixFinder, matrix, own_axes
from gradtx._spec.arguments import wrong_type
from gradtx._spec.errors import Misuse, listing, warn
from gradtx._spec.selectors import Selector, select
from gradtx._spec.trees import Tree, dtype_of
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape

Keys = tuple[Any, ...]

# These are searched for in names that are in lower case, with `_` between the words.
_TABLE = re.compile(r"embed|(^|_)(emb|wte|wpe|pos|cls)(_|$)")
_HEAD = re.compile(r"(^|_)head$|logits|classifier|readout|unembed")
_VECTOR = re.compile(r"(^|_)(bias|scale|gamma|beta)$|^b$")
_NORM = re.compile(r"norm|(^|_)ln(_|$)")
_QUERY = re.compile(r"^(query|w?q)(_proj)?$")
_INTO_HEADS = re.compile(r"^(query|key|value|w?[qkv])(_|$)")
_ATTENTION = re.compile(r"^(query|w?q)(_proj)?$|qkv")
_POSITIONS = re.compile(r"(^|_)(wpe|pos|position|positional)(_|$)")
_OUT_OF_HEADS = re.compile(r"(^|_)(out|output|w?o)(_proj)?$")


class _Model:
    """The shapes of a tree's weights by their keys, and what they tell of each other."""

    def __init__(self, tree: Tree) -> None:
        self.source = tree.source
        self.shapes: dict[Keys, Shape] = {
            keys: x.shape
            for keys, x in zip(tree.keys, tree.values, strict=True)
            if dtype_of(x) is not None and hasattr(x, "shape")
        }
        levels = zip(*(keys[:-2] for keys in self.shapes), strict=False)
        self.top = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        """How many keys all weights share, such as Linen's "params"."""
        self.kernels: dict[Keys, dict[str, Shape]] = collections.defaultdict(dict)
        """For each module, the kernels of the layers in it."""
        self.stacks: dict[Keys, set[Shape]] = collections.defaultdict(set)
        """For each module, the first axes that the norms anywhere in it are stacked along."""
        for keys, shape in self.shapes.items():
            owner, name = _names(keys)
            if name == "kernel":
                self.kernels[keys[:-2]][owner] = shape
            elif (
                name in ("scale", "weight")
                and _NORM.search(owner)
                and not _INTO_HEADS.search(owner)
            ):
                for depth in range(len(keys)):
                    self.stacks[keys[:depth]].add(shape[:-1])

    def is_head(self, keys: Keys) -> bool:
        """By its layer's name, or that of a small outermost module, as in head/layers/0/weight."""
        if _HEAD.search(_names(keys)[0]):
            return True
        outermost = keys[: self.top + 1]
        named = len(keys) <= self.top + 4 and _HEAD.search(_names(outermost)[1])
        return bool(named) and not self._has_attention(outermost)

    def _is_expert(self, keys: Keys) -> bool:
        """By the name of the nearest such module, unless that is a whole block, with attention."""
        named = [n for n, key in enumerate(keys, 1) if re.search("expert|moe", str(key).lower())]
        return bool(named) and not self._has_attention(keys[: named[-1]])

    def _has_attention(self, module: Keys) -> bool:
        inside = (keys for keys in self.shapes if keys[: len(module)] == module)
        return any(_ATTENTION.search(_names(keys)[0]) for keys in inside)

    def is_table(self, keys: Keys) -> bool:
        return self.layer(keys)[0] == "Embedding" or any(map(_TABLE.search, _names(keys)))

    def layer(self, keys: Keys) -> tuple[str, Any]:
        """The name of the Equinox class that holds a weight, if one does, and that layer."""
        node = self.source
        for key in keys[:-1]:
            if isinstance(node, dict | list | tuple) and not hasattr(node, "_fields"):
                node = node.get(key) if isinstance(node, dict) else node[key]
            else:
                node = getattr(node, str(key), None)
        own = [x.__name__ for x in type(node).__mro__ if x.__module__.startswith("equinox.nn")]
        return own[0] if own else "", node

    def readings(self, keys: Keys) -> list[MatrixAxes | None]:
        """All that a weight with two or more axes could be. `None` is "no hidden matrix"."""
        (owner, name), (kind, layer) = _names(keys), self.layer(keys)
        if self.is_head(keys) or self.is_table(keys) or _VECTOR.search(name) or "Norm" in kind:
            return [None]
        if name == "kernel":
            return list(self._flax_readings(keys))
        if name == "weight" and kind == "Linear":
            return [matrix(-1, -2)]
        if name == "weight" and kind.startswith("Conv"):
            inputs = layer.num_spatial_dims + 1
            return [matrix(tuple(range(-inputs, 0)), -inputs - 1)]
        return [None] if _NORM.search(name) or (name == "weight" and _NORM.search(owner)) else []

    def _flax_readings(self, keys: Keys) -> list[MatrixAxes]:
        """A kernel's axes are a stack's, then inputs, then outputs. Each clue rules some out."""
        shape, bias = self.shapes[keys], self.shapes.get((*keys[:-1], "bias"))
        n, owner = len(shape), _names(keys)[0]
        # A reading is a pair: where the inputs start, and where the outputs do.
        cuts = {(i, j) for j in range(1, n) for i in range(j)}
        if bias is not None:
            cuts = {(i, j) for i, j in cuts if shape[:i] + shape[j:] == bias}
        if len(cuts) > 1:
            cuts &= self._as_attention(keys) or cuts
        if len(cuts) > 1 and "conv" in owner:
            cuts = {(i, j) for i, j in cuts if j == n - 1}
        if len(cuts) > 1 and self._is_expert(keys):
            cuts &= {(n - 2, n - 1)}
        if len(cuts) > 1 and (stacked := self._stacked(keys)) is not None:
            cuts = {(i, j) for i, j in cuts if i == stacked}
        return [matrix(tuple(range(i - n, j - n)), tuple(range(j - n, 0))) for i, j in cuts]

    def _as_attention(self, keys: Keys) -> set[tuple[int, int]]:
        """The readings in which the query's outputs are the output layer's inputs."""
        layers, owner = self.kernels[keys[:-2]], _names(keys)[0]
        query, out = (
            next((shape for name, shape in layers.items() if names.search(name)), ())
            for names in (_QUERY, _OUT_OF_HEADS)
        )
        n, cuts = len(self.shapes[keys]), set()
        for head_axes in (1, 2) if len(query) == len(out) == n else ():
            i = n - head_axes - 1
            if i >= 0 and query[:i] + query[i + 1 :] == out[:-1]:
                if _INTO_HEADS.search(owner):
                    cuts.add((i, i + 1))
                elif _OUT_OF_HEADS.search(owner):
                    cuts.add((i, n - 1))
        return cuts

    def _stacked(self, keys: Keys) -> int | None:
        """How many axes the nearest norms are stacked along, if they agree and the weight fits."""
        nearest = next(filter(None, (self.stacks[keys[:n]] for n in range(len(keys))[::-1])), ())
        fitting = [stack for stack in nearest if self.shapes[keys][: len(stack)] == stack]
        return len(fitting[0]) if len(fitting) == 1 else None


def _names(keys: Keys) -> tuple[str, str]:
    """The names of a weight's layer and of the weight, without any numbering."""
    spaced = (re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower() for key in keys)
    names = ["", "", *filter(None, (name.rstrip("_0123456789") for name in spaced))]
    return names[-2], names[-1]


class TransformerMatrices(MatrixFinder):
    overrides: tuple[tuple[Selector, MatrixAxes | None], ...]

    def find(self, tree: Tree) -> list[MatrixAxes | None]:
        model, given = _Model(tree), self._given(tree)
        readings = {
            keys: model.readings(keys)
            for keys, shape in model.shapes.items()
            if len(shape) > 1 and keys not in given
        }
        if unclear := [keys for keys, found in readings.items() if len(found) != 1]:
            raise Misuse(
                f"transformer_matrices cannot tell which axes of {_paths(unclear)} form a matrix. "
                f"The first has shape {model.shapes[unclear[0]]}. Say so in `overrides`, as in "
                f"`transformer_matrices({{{_paths(unclear[:1])}: gradtx.matrix(-2, -1)}})`, with "
                "`None` for what is no hidden matrix."
            )
        found = {keys: axes for keys, (axes,) in readings.items() if axes}
        found.pop(_head_by_shape(model, found, given), None)
        return [given.get(keys, found.get(keys)) for keys in tree.keys]

    def _given(self, tree: Tree) -> dict[Keys, MatrixAxes | None]:
        given: dict[Keys, MatrixAxes | None] = {}
        for selector, axes in self.overrides:
            for keys, chosen in zip(tree.keys, selector.matches(tree), strict=True):
                if chosen and given.setdefault(keys, axes) != axes:
                    raise Misuse(f"transformer_matrices: two `overrides` select {_paths([keys])}.")
        return given


def _head_by_shape(model: _Model, found: dict[Keys, MatrixAxes], given: dict[Keys, Any]) -> Keys:
    """The keys of an output head that is not called one, or no keys."""
    tables = {keys: shape for keys, shape in model.shapes.items() if model.is_table(keys)}
    depth = max([model.top + 2, *(len(keys) for keys in tables if len(tables[keys]) == 2)])
    outer = [keys for keys in found if len(keys) <= depth and len(model.shapes[keys]) == 2]
    tokens = [x for keys, x in tables.items() if not any(map(_POSITIONS.search, _names(keys)))]
    # A head has a table's width as its inputs, and its rows as its outputs.
    like_table = [
        keys for keys in outer if found[keys].pieces(model.shapes[keys])[0][::-1] in tokens
    ]
    if named := [shape for keys, shape in model.shapes.items() if model.is_head(keys)]:
        if any(shape in tokens or shape[::-1] in tokens for shape in named):
            return ()
        outer = like_table  # The named ones may be extra, as a value head is.
    if any(len(keys) <= depth and len(model.shapes.get(keys, ())) == 2 for keys in given):
        outer = like_table  # The caller has looked at the outer layers.
    if len(like_table) == 1:
        return like_table[0]
    if doubts := like_table or [keys for keys in outer if len(keys) <= model.top + 2]:
        warn(
            f"transformer_matrices cannot tell whether an output head is among {_paths(doubts)}, "
            "and takes them as hidden matrices. In `overrides`, give a head `None`, or one of "
            "them its `gradtx.matrix`."
        )
    return ()


def _paths(keys: list[Keys]) -> str:
    return listing("/".join(map(str, x)) for x in keys)


@constructor
def transformer_matrices(overrides: Any = None) -> MatrixFinder:
    """Finds the hidden matrices of a Flax or Equinox transformer, for the argument `matrices`.

    It takes dense layers, attention, experts and convolutions, stacked along first axes or not. It
    leaves out embeddings, output heads, norms and biases. It goes by names and shapes, and refuses
    a weight that they do not explain: see what it found with `summary`. It is also a selector, of
    the leaves that it takes.

    Args:
        overrides: A dict from patterns or selectors to a `matrix`, or to `None` for no matrix.

    Examples:
        >>> layer = {"kernel": jnp.ones((6, 8, 24)), "bias": jnp.ones((6, 24))}
        >>> params = {"embed": jnp.ones((99, 8)), "layers": {"qkv": layer, "up": layer}}
        >>> hidden = gradtx.transformer_matrices({"*/qkv/kernel": gradtx.matrix(blocks=3)})
        >>> [x.matrix for x in gradtx.summary(gradtx.muon(0.02, matrices=hidden), params).leaves]
        ['', '', '18 × (8 → 8)', '', '6 × (8 → 24)']
    """
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(
        isinstance(x, str | Selector) for x in overrides
    ):
        expected = "a dict from patterns and selectors to matrices"
        raise wrong_type("transformer_matrices: `overrides`", expected, overrides)
    return TransformerMatrices(
        tuple(
            (select(key) if isinstance(key, str) else key, None if axes is None else own_axes(axes))
            for key, axes in overrides.items()
        )
    )
