"""Flax's holders of an optimizer and its state, made to call `step`."""

from collections.abc import Mapping
from typing import Any, Self

from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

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

    def update(self, model: Any, grads: PyTree, /, **kwargs: Any) -> None:
        """Steps the model's parameters in place. The keywords go to the optimizer.

        Flax's also returns the updates. Here they never exist as arrays, so it returns nothing.
        """
        options = _graph_option(self)
        params, grads = (_arrays(nnx.state(x, self.wrt, **options)) for x in (model, grads))
        tx = as_transform(self.tx, "Optimizer")
        params, state = tx.step(grads, _arrays(self.opt_state), params, **_arrays(kwargs))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, **options))
        self.step[...] += 1


class TrainState(train_state.TrainState):
    """Linen's `TrainState`, with the same fields.

    Examples:
        >>> import gradtx.flax
        >>> params, tx = {"w": jnp.ones(2)}, gradtx.sgd(0.5)
        >>> state = gradtx.flax.TrainState.create(apply_fn=None, params=params, tx=tx)
        >>> print(state.apply_gradients(grads=params).params["w"])
        [0.5 0.5]
    """

    def apply_gradients(
        self, *, grads: PyTree, tx_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> Self:
        """The train state after one step.

        Args:
            tx_kwargs: Keywords for the optimizer, such as `value` or `weight`.
            kwargs: Further fields to replace.
        """
        tx, extra = as_transform(self.tx, "TrainState"), tx_kwargs or {}
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:
            # Flax's float8 layers pass their new scales in the place of gradients.
            params, state = tx.step(grads["params"], self.opt_state, self.params["params"], **extra)
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = tx.step(grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)


def _graph_option(optimizer: Any) -> dict[str, Any]:
    """The keyword with which Flax treats a model as a graph or as a tree, if it has that choice."""
    graph = getattr(optimizer, "graph", None)
    return {} if graph is None else {"graph": graph}


def _arrays(tree: PyTree) -> PyTree:
    """A tree of NNX variables as a tree of their arrays."""
    return nnx.as_pure(tree) if hasattr(nnx, "as_pure") else nnx.pure(tree)
