"""NNX's `Optimizer`, made to call `step`."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from gradtx._autodiff.gradients import Gradients
from gradtx._autodiff.keywords import check_keywords
from gradtx._chain.chain import as_transform
from gradtx._flax.pure_loss import pure_loss
from gradtx._spec.arguments import Flag, Function, PyTree, check_argument
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree, dtype_of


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
        params, grads = self._trained(model), self._trained(grads)
        tx = as_transform(self.tx, "Optimizer")
        self._assign(model, *tx.step(grads, arrays_of(self.opt_state), params, **arrays_of(kwargs)))

    def value_and_step(
        self,
        loss_fn: Callable[..., Any],
        model: Any,
        *args: Any,
        has_aux: bool = False,
        **extra: Any,
    ) -> Any:
        """`nnx.value_and_grad` and `update` in one call, as `gradtx.value_and_step` is.

        It trains the variables that `wrt` selects, in place. Whatever else the loss changes in the
        model or in `args`, such as random streams and batch statistics, is changed once. It saves
        the gradient's memory under `nnx.jit`, with the model and the optimizer donated.

        Args:
            loss_fn: Takes `(model, *args)`, and returns the loss without any loss scale.
            has_aux: `loss_fn` returns `(loss, aux)`.
            extra: Keywords for the optimizer, such as `weight`. It also gets the loss as `value`.

        Returns:
            What `loss_fn` returns.

        Examples:
            >>> from flax import nnx
            >>> import gradtx.flax
            >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
            >>> optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.5), wrt=nnx.Param)
            >>> loss = optimizer.value_and_step(lambda m, x: m(x).sum(), model, jnp.zeros(2))
            >>> print(loss, model.bias[...])
            0.0 [-0.5]
        """
        if isinstance(loss_fn, nnx.Module) and not isinstance(model, nnx.Pytree):
            raise TypeError("value_and_step: the order of the arguments is (loss_fn, model).")
        loss_fn = check_argument(Function, loss_fn, "value_and_step: `loss_fn`")
        has_aux = check_argument(Flag, has_aux, "value_and_step: `has_aux`")
        tx, params = as_transform(self.tx, "Optimizer"), self._trained(model)
        with blaming("value_and_step"):
            check_keywords(loss_fn, 1 + len(args), tx._program, extra)
            _check_differentiable(params)
        with pure_loss(loss_fn, model, args, params, has_aux) as loss:
            gradients = Gradients(loss, params, tx, arrays_of(self.opt_state), has_aux=True)
            value = loss.write_back(gradients.value)
        # The parameters are read again, since a layer such as `nnx.WeightNorm` assigns to them.
        self._assign(
            model, *gradients.step(gradients.grads, self._trained(model), arrays_of(extra))
        )
        return value

    def _trained(self, model: Any) -> PyTree:
        return arrays_of(nnx.state(model, self.wrt, **graph_option(self)))

    def _assign(self, model: Any, params: PyTree, state: Any) -> None:
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, **graph_option(self)))
        self.step[...] += 1


def _check_differentiable(params: PyTree) -> None:
    tree = Tree(params)
    pairs = zip(tree.paths, tree.values, strict=True)
    if others := [path for path, x in pairs if x is not None and dtype_of(x) is None]:
        raise Misuse(
            f"`wrt` should select only floating-point variables, but selects {quoted(others)}. "
            "Narrow it, as in `wrt=nnx.All(nnx.Param, your_filter)`."
        )


def graph_option(optimizer: Any) -> dict[str, Any]:
    """The keyword with which Flax treats a model as a graph or as a tree, if it has that choice."""
    graph = getattr(optimizer, "graph", None)
    return {} if graph is None else {"graph": graph}


def arrays_of(tree: PyTree) -> PyTree:
    """A tree of NNX variables as a tree of their arrays."""
    return nnx.as_pure(tree) if hasattr(nnx, "as_pure") else nnx.pure(tree)
