"""Which leaves Muon takes, and noticing when its default cannot be what was meant."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx._chain.flow import Flow
from gradtx._optimizers.matrices import matrix_axes
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import listing, warn
from gradtx._spec.selectors import evaluate
from gradtx._spec.trees import Tree
from gradtx._transforms.groups import Labeller

_BIAS_NAMES = ("bias", "b")


class MuonLabels(Labeller):
    """The function from parameters to the labels "muon" and "adam"."""

    matrices: Any
    mask: Any

    def review(self, flow: Flow) -> None:
        if self.matrices is None:
            trained = [i for leaf in flow.leaves for i in leaf.members]
            warn_of_missed_weights(flow.tree, trained, self.mask)

    def __call__(self, params: PyTree) -> PyTree:
        tree = Tree(params)
        pairs = zip(matrix_axes(self.matrices, tree), evaluate(self.mask, tree), strict=True)
        return tree.like(["muon" if axes and chosen else "adam" for axes, chosen in pairs])


def warn_of_missed_weights(tree: Tree, trained: Sequence[int], mask: Any) -> None:
    """Warns if weights that were meant for Muon go to AdamW. `trained` lists their positions."""
    selected = evaluate(mask, tree)
    offered = [i for i in trained if selected[i]]
    ranks = {i: len(np.shape(tree.values[i])) for i in offered}
    taken = [i for i in offered if ranks[i] == 2]
    missed = [i for i in offered if ranks[i] > 2]

    def paths(positions: Sequence[int]) -> str:
        return listing(tree.paths[i] for i in positions)

    if not missed:
        if mask is not None and offered and not taken:
            warn(
                f"muon: `muon_mask` selects no matrix, only {paths(offered)}, so every leaf goes "
                "to AdamW. Select the weights that Muon should take."
            )
        return

    # A mask that lets vectors through only keeps some leaves out, and leaves the rest to Muon.
    picked_out = mask is not None and min(ranks.values()) >= 2
    biases = {keys[:-1]: i for i, keys in enumerate(tree.keys) if keys and keys[-1] in _BIAS_NAMES}
    if taken and not picked_out and not any(_holds_matrices(tree, i, biases) for i in missed):
        return
    message = f"muon: by default it takes only leaves with two axes, so AdamW gets {paths(missed)}."
    if taken_biases := sorted(set(taken) & set(biases.values())):
        message += f" Muon gets {paths(taken_biases)}, which look like biases."
    warn(
        f"{message} Pass `matrices=gradtx.transformer_matrices()`. Or name the axes there, such as "
        "`MuonDimensionNumbers(-2, -1)` for stacked layers, and leave all that is meant for AdamW "
        "out of `muon_mask`."
    )


def _holds_matrices(tree: Tree, position: int, biases: dict[tuple[Any, ...], int]) -> bool:
    """Whether a leaf looks like stacked layers or attention heads, and not like a convolution."""
    bias = biases.get(tree.keys[position][:-1])
    if bias is not None and tree.values[bias] is not None:
        return _long_axes(tree.values[bias]) > 1
    value = tree.values[position]
    return value.ndim == _long_axes(value) == 3 and "conv" not in tree.paths[position].lower()


def _long_axes(value: Any) -> int:
    return sum(length > 1 for length in np.shape(value))
