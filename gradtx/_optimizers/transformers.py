"""Finding the hidden matrices of a Flax or Equinox model, and refusing what is not certain."""

from collections.abc import Collection, Mapping
from typing import Any

from gradtx._optimizers.heads import find_heads
from gradtx._optimizers.layers import Keys, Model
from gradtx._optimizers.matrices import MatrixAxes, MatrixFinder, own_axes
from gradtx._spec.arguments import wrong_type
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.selectors import Selector, select
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor

Found = dict[Keys, MatrixAxes | None]


class TransformerMatrices(MatrixFinder):
    overrides: tuple[tuple[Selector, MatrixAxes | None], ...]

    def find(self, tree: Tree) -> list[MatrixAxes | None]:
        found, _, _ = self._read(tree)
        return [found.get(keys) for keys in tree.keys]

    def check(self, tree: Tree, positions: Collection[int]) -> None:
        _, unknown, maybe_heads = self._read(tree)
        shapes = {tree.keys[i]: getattr(tree.values[i], "shape", ()) for i in positions}
        if unknown := [keys for keys in unknown if keys in shapes]:
            raise _refusal("which axes of {} form a matrix", unknown, shapes)
        if maybe_heads := [keys for keys in maybe_heads if keys in shapes]:
            raise _refusal("whether an output head is among {}", maybe_heads, shapes)

    def _read(self, tree: Tree) -> tuple[Found, list[Keys], list[Keys]]:
        """The matrices, the weights of no known layer, and the matrices that may be heads."""
        model, given = Model(tree), self._given(tree)
        readings = {
            keys: model.readings(keys)
            for keys, shape in model.shapes.items()
            if len(shape) > 1 and keys not in given
        }
        unknown = [keys for keys, x in readings.items() if not x and keys[-1:] != ("kernel",)]
        if unclear := [keys for keys, x in readings.items() if len(x) != 1 and keys not in unknown]:
            raise _refusal("which axes of {} form a matrix", unclear, model.shapes)
        found = {keys: x[0] for keys, x in readings.items() if x} | given
        heads, maybe_heads = find_heads(model, found, given)
        return found | dict.fromkeys(heads), unknown, maybe_heads

    def _given(self, tree: Tree) -> Found:
        given: Found = {}
        for selector, axes in self.overrides:
            for keys, chosen in zip(tree.keys, selector.matches(tree), strict=True):
                if chosen and given.setdefault(keys, axes) != axes:
                    raise Misuse(f"transformer_matrices: two `overrides` select {_paths([keys])}.")
        return given


def _refusal(question: str, weights: list[Keys], shapes: Mapping[Keys, Any]) -> Misuse:
    return Misuse(
        f"transformer_matrices cannot tell {question.format(_paths(weights))}. The first has shape "
        f"{shapes[weights[0]]}. Say so in `overrides`, as in "
        f"`transformer_matrices({{{_paths(weights[:1])}: None}})`: `None` for what is no hidden "
        "matrix, and `gradtx.matrix(inputs, outputs)` for what is."
    )


def _paths(keys: list[Keys]) -> str:
    return quoted("/".join(map(str, x)) for x in keys)


@constructor
def transformer_matrices(overrides: Any = None) -> MatrixFinder:
    """Finds the hidden matrices of a Flax or Equinox transformer, for the argument `matrices`.

    It takes dense layers, attention, experts, convolutions and LoRA's factors, stacked along first
    axes or not. It leaves out embeddings, output heads, norms and biases. It goes by whole names
    and by shapes, and refuses a weight that they do not explain: see what it found with `summary`.
    It is also a selector, of the leaves that it takes.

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
