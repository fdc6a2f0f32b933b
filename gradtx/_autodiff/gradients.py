"""A loss's value and gradients, and the optimizer's step inside the pass that computes them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._autodiff.backward import BackwardPass
from gradtx._autodiff.scheduler import Scheduled, Scheduler
from gradtx._autodiff.trained import trained_leaves
from gradtx._backends.jobs import is_staging
from gradtx._backends.xla import Xla
from gradtx._chain.statistics import statistics_in
from gradtx._chain.transform import Transform
from gradtx._inspect.metrics import loss_scales, scale_loss
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import Axes, tracks_variation, vary, varying_axes
from gradtx._spec.errors import blaming
from gradtx._spec.trees import Tree, dtype_of, is_array


class Gradients:
    """Differentiates `loss_fn(params)` for one step of `tx`, with the loss scale in `state`.

    Without `release`, it is `jax.value_and_grad`, and `step` is `tx.step`.
    """

    def __init__(
        self,
        loss_fn: Callable[[PyTree], Any],
        params: PyTree,
        tx: Transform,
        state: Any,
        has_aux: bool,
        release: bool = True,
    ) -> None:
        tree, replica_axes = Tree(params), tx._program.replica_axes
        with blaming("value_and_step"):
            arrays = trained_leaves(tree)
        one = jnp.ones((), jnp.float32)
        scale = scale_loss(one, state) if loss_scales(state) else one

        def differentiate(arrays: dict[int, Any], scale: jax.Array) -> tuple[Any, dict[int, Any]]:
            def loss_of(arrays: dict[int, Any]) -> tuple[jax.Array, Any]:
                value = loss_fn(tree.like([arrays.get(i, x) for i, x in enumerate(tree.values)]))
                return loss_in(value, has_aux), value

            # Or `shard_map` would sum the gradients, which is the work of `data_parallel`.
            arrays = {i: vary(x, replica_axes) for i, x in arrays.items()}
            loss, pull_back, value = jax.vjp(loss_of, arrays, has_aux=True)
            _check_is_per_replica(loss, replica_axes)
            seed = vary(scale.astype(loss.dtype), tuple(varying_axes(loss)))
            # For a complex parameter, JAX gives the conjugate of the direction of ascent.
            gradients = pull_back(seed)[0].items()
            return value, {i: jnp.conj(g) if jnp.iscomplexobj(g) else g for i, g in gradients}

        self._scheduler: Scheduler | None = None
        # Outside `jit` every array is computed, and so nothing could be saved.
        if release and is_staging():
            backward = BackwardPass(differentiate, arrays, scale)
            self.value, self.by_position = backward.value, backward.gradients
            self._scheduler = Scheduler(backward)
            # The pass that finds float8 layers' new scales reads the weights, and so goes first.
            if statistics := sorted(statistics_in(tree).intersection(arrays)):
                self._scheduler.wait_for([self.by_position[i] for i in statistics])
        else:
            self.value, self.by_position = differentiate(arrays, jnp.asarray(scale))
        self.grads = tree.like([self.by_position.get(i) for i in range(len(tree.values))])
        self._tx, self._state, self._loss = tx, state, loss_in(self.value, has_aux)

    def step(self, grads: PyTree, params: PyTree, extra: dict[str, Any]) -> tuple[PyTree, Any]:
        """The new parameters and state. `grads` is `self.grads`, or a subtree at its start."""
        tx, extra = self._tx, {"value": self._loss} | extra
        if self._scheduler is None:
            return tx.step(grads, self._state, params, **extra)
        with blaming("value_and_step"):
            backend = Scheduled(self._scheduler, Xla(tx._program.traces))
            return tx._advance(grads, self._state, params, extra, True, backend)

    @property
    def notes(self) -> dict[int, str]:
        """By position, what the step did with each gradient."""
        return self._scheduler.notes if self._scheduler else {}


def loss_in(value: Any, has_aux: bool) -> jax.Array:
    """The loss in what a loss function has returned."""
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        found = type(value).__name__
        raise TypeError(f"value_and_step: with `has_aux`, expected (loss, aux), not a {found}.")
    loss = value[0] if has_aux else value
    dtype = dtype_of(loss)
    if dtype is None or dtype.kind == "c" or np.shape(loss) != ():
        found = jax.typeof(loss).str_short() if is_array(loss) else f"a {type(loss).__name__}"
        raise TypeError(
            f"value_and_step: the loss must be a real floating-point scalar, but is {found}. "
            "To return more, pass `has_aux=True`."
        )
    return jnp.asarray(loss)


def _check_is_per_replica(loss: jax.Array, replica_axes: Axes) -> None:
    for axis in filter(tracks_variation, replica_axes):
        if axis not in varying_axes(loss):
            raise ValueError(
                f"value_and_step: the loss is already reduced over {axis!r}, and data_parallel "
                "would average its gradient again. Return each replica's own loss, and take "
                "`jax.lax.pmean` of the value afterwards."
            )
