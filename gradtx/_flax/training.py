"""Linen's `TrainState`, made to call `step`. It does not import NNX."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from gradtx._chain.chain import as_transform
from gradtx._chain.statistics import Call
from gradtx._inspect.metrics import entries_called
from gradtx._spec.arguments import PyTree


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
            call = Call(
                entries_called(state, "skipped"),
                entries_called(self.opt_state, "mini_step"),
                tx._program.replica_axes,
            )
            old, new = self.params[OVERWRITE_WITH_GRADIENT], grads[OVERWRITE_WITH_GRADIENT]
            statistics = jax.tree.map(call.overwritten, old, new)
            params = {"params": params, OVERWRITE_WITH_GRADIENT: statistics}
        else:
            params, state = tx.step(grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)


def __getattr__(name: str) -> Any:
    """Pickles from release 0.2.0 look for `Optimizer` in this module."""
    if name != "Optimizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradtx._flax.optimizer import Optimizer

    return Optimizer
