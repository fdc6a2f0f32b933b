"""NNX's `Optimizer`, made to call `step`."""

from typing import Any

from flax import nnx

from gradtx._chain.chain import as_transform
from gradtx._spec.arguments import PyTree


class Optimizer(nnx.Optimizer[Any]):
    """`nnx.Optimizer`, with the same arguments and the same state.

    Examples:
        >>> from flax import nnx
        >>> import gradtx.flax
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.5), wrt=nnx.Param)
        >>> optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(2)).sum())(model))
        >>> print(model.bias[...], optimizer.step[...])
        [-0.5] 1
    """

    def update(self, model: Any, grads: PyTree, /, **kwargs: Any) -> None:  # type: ignore[override]
        """Steps the model's parameters in place. The keywords go to the optimizer.

        Flax's also returns the updates. Here they never exist as arrays, so it returns nothing.
        """
        options = graph_option(self)
        params, grads = (arrays_of(nnx.state(x, self.wrt, **options)) for x in (model, grads))
        tx = as_transform(self.tx, "Optimizer")
        params, state = tx.step(grads, arrays_of(self.opt_state), params, **arrays_of(kwargs))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, **options))
        self.step[...] += 1


def graph_option(optimizer: Any) -> dict[str, Any]:
    """The keyword with which Flax treats a model as a graph or as a tree, if it has that choice."""
    graph = getattr(optimizer, "graph", None)
    return {} if graph is None else {"graph": graph}


def arrays_of(tree: PyTree) -> PyTree:
    """A tree of NNX variables as a tree of their arrays."""
    return nnx.as_pure(tree) if hasattr(nnx, "as_pure") else nnx.pure(tree)
