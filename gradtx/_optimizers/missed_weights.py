"""Which leaves Muon takes, and refusing a default that would miss weights."""

from typing import Any

import numpy as np

from gradtx._chain.flow import Flow
from gradtx._optimizers.matrices import MatrixFinder, matrix_axes
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.selectors import evaluate
from gradtx._spec.trees import Tree
from gradtx._transforms.groups import Labeller


class MuonLabels(Labeller):
    """The function from parameters to the labels "muon" and "adam"."""

    matrices: Any
    mask: Any

    def __call__(self, params: PyTree) -> PyTree:
        tree = Tree(params)
        pairs = zip(matrix_axes(self.matrices, tree), evaluate(self.mask, tree), strict=True)
        return tree.like(["muon" if axes and chosen else "adam" for axes, chosen in pairs])

    def check_start(self, flow: Flow) -> None:
        tree, selected = flow.shown, evaluate(self.mask, flow.shown)
        offered = [i for leaf in flow.leaves for i in leaf.members if selected[i]]
        if isinstance(self.matrices, MatrixFinder):
            self.matrices.check(tree, offered)
        if self.matrices is not None:
            return
        shapes = {tree.paths[i]: np.shape(tree.values[i]) for i in offered}
        if missed := [path for path, shape in shapes.items() if len(shape) > 2]:
            within = "" if self.mask is None else ", joined to your selector by `&`"
            raise Misuse(
                f"without `matrices` it takes only leaves with two axes, so it would leave "
                f"{quoted(missed)} to AdamW, and take any stacked biases for matrices. The first "
                f"has shape {shapes[missed[0]]}. If its first axis counts layers, put `per_layer` "
                "before the optimizer. Or pass `matrices=gradtx.transformer_matrices()`, or "
                "a tree of `gradtx.matrix`. For Optax's choice of all leaves with two axes, pass "
                f"`muon_mask=gradtx.select(min_ndim=2) & ~gradtx.select(min_ndim=3)`{within}."
            )
        if self.mask is not None and shapes and all(len(x) < 2 for x in shapes.values()):
            raise Misuse(
                f"`muon_mask` selects no matrix, only {quoted(shapes)}, so every leaf would go to "
                "AdamW. Select the weights that Muon should take."
            )
