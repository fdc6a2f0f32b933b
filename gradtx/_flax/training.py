"""Linen's `TrainState`, made to call `step`. It does not import NNX."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from gradtx._autodiff.gradients import Gradients
from gradtx._autodiff.keywords import check_keywords
from gradtx._autodiff.value_and_step import value_and_step
from gradtx._chain.chain import as_transform
from gradtx._chain.statistics import Call
from gradtx._chain.transform import Transform
from gradtx._inspect.metrics import entries_called
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, quoted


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
        if _has_statistics(grads):
            params, state = tx.step(grads["params"], self.opt_state, self.params["params"], **extra)
            statistics = self._statistics(tx, state, grads[OVERWRITE_WITH_GRADIENT])
            params = {"params": params, OVERWRITE_WITH_GRADIENT: statistics}
        else:
            params, state = tx.step(grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)

    def value_and_step(
        self, loss_fn: Callable[..., Any], *args: Any, has_aux: bool = False, **extra: Any
    ) -> tuple[Any, Self]:
        """`jax.value_and_grad` and `apply_gradients` in one call, as `gradtx.value_and_step` is.

        It saves the gradient's memory under `jit`, with the train state donated and returned first.

        Args:
            loss_fn: Takes `(params, *args)`, and returns the loss without any loss scale.
            has_aux: `loss_fn` returns `(loss, aux)`.
            extra: Keywords for the optimizer, such as `weight`. It also gets the loss as `value`.

        Returns:
            What `loss_fn` returns, and the train state after one step.

        Examples:
            >>> import gradtx.flax
            >>> tx, w = gradtx.sgd(0.25), jnp.array(3.0)
            >>> state = gradtx.flax.TrainState.create(apply_fn=None, params=w, tx=tx)
            >>> loss, state = state.value_and_step(lambda w, y: (w - y) ** 2, 1.0)
            >>> print(loss, state.params)
            4.0 2.0
        """
        tx = as_transform(self.tx, "TrainState")
        step = value_and_step(loss_fn, tx, has_aux)
        if not _has_statistics(self.params):
            value, params, state = step(self.params, self.opt_state, *args, **extra)
            return value, self.replace(step=self.step + 1, params=params, opt_state=state)

        def loss_of(parts: tuple[PyTree, PyTree]) -> Any:
            return loss_fn({"params": parts[0], **parts[1]}, *args)

        with blaming("value_and_step"):
            check_keywords(loss_fn, 1 + len(args), tx._program, extra)
            _check_collections(self.params)
        # `create` has shown the optimizer only the collection "params", so that goes first.
        statistics = {OVERWRITE_WITH_GRADIENT: self.params[OVERWRITE_WITH_GRADIENT]}
        parts = self.params["params"], statistics
        gradients = Gradients(loss_of, parts, tx, self.opt_state, has_aux)
        grads, given = gradients.grads
        params, state = gradients.step(grads, self.params["params"], extra)
        statistics = self._statistics(tx, state, given[OVERWRITE_WITH_GRADIENT])
        params = {"params": params, OVERWRITE_WITH_GRADIENT: statistics}
        return gradients.value, self.replace(step=self.step + 1, params=params, opt_state=state)

    def _statistics(self, tx: Transform, new_state: Any, given: PyTree) -> PyTree:
        """The float8 layers' next scales, from what they passed in the place of gradients."""
        call = Call(
            entries_called(new_state, "skipped"),
            entries_called(self.opt_state, "mini_step"),
            tx._program.replica_axes,
        )
        return jax.tree.map(call.overwritten, self.params[OVERWRITE_WITH_GRADIENT], given)


def _has_statistics(tree: PyTree) -> bool:
    return isinstance(tree, Mapping) and OVERWRITE_WITH_GRADIENT in tree


def _check_collections(params: Mapping[str, PyTree]) -> None:
    if set(params) != {"params", OVERWRITE_WITH_GRADIENT}:
        raise Misuse(
            f"with float8 layers, the train state's `params` should have the collections 'params' "
            f"and {OVERWRITE_WITH_GRADIENT!r}, but has {quoted(params)}. Give the loss any others "
            "as an argument."
        )


def __getattr__(name: str) -> Any:
    """Pickles from release 0.2.0 look for `Optimizer` in this module."""
    if name != "Optimizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradtx._flax.optimizer import Optimizer

    return Optimizer
