"""A loss of an NNX model as a pure function of its parameters.

The loss runs on a copy of the model and of its other arguments, and also returns that copy. Flax's
update context then carries the changes over to the caller's objects, as in its own transforms.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from gradtx._autodiff.gradients import loss_in
from gradtx._autodiff.unchanged import without_copies
from gradtx._spec.arguments import PyTree
from gradtx._spec.compat import is_ref
from gradtx._spec.trees import is_mutable

_TAG = "gradtx.value_and_step"


class PureLoss:
    """Takes the trained arrays, and returns `(loss, changes)`."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        model: Any,
        args: tuple[Any, ...],
        params: PyTree,
        has_aux: bool,
    ) -> None:
        self._loss_fn, self._params, self._has_aux = loss_fn, params, has_aux
        if any(map(is_ref, jax.tree.leaves((model, args)))):
            raise TypeError(
                "value_and_step: expected variables that hold arrays, but the model or an argument "
                "holds a `jax.Ref`, which cannot be differentiated. Create them without `ref=True`."
            )
        # They are split together, because they may share variables, such as a random stream.
        with nnx.split_context(_TAG) as context:
            self._graph, self._variables = context.split((model, args))
        if any(map(is_mutable, jax.tree.leaves(self._variables))):  # A merge would not copy these.
            self._variables = nnx.with_vars(self._variables, hijax=False)

    def __call__(self, params: PyTree) -> tuple[jax.Array, Any]:
        loss, changes = without_copies(lambda: self._on_copy(params))
        # The step overwrites a parameter in place only if it gets the caller's very array.
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(self._params), strict=True)
        originals = {id(traced): original for traced, original in pairs}
        return loss, jax.tree.map(lambda x: originals.get(id(x), x), changes)

    def _on_copy(self, params: PyTree) -> tuple[jax.Array, Any]:
        with nnx.merge_context(_TAG, True) as context:
            model, args = context.merge(self._graph, self._variables)
        nnx.update(model, params)
        value = self._loss_fn(model, *args)
        loss = loss_in(value, self._has_aux)
        with nnx.split_context(_TAG) as context:
            return loss, context.split((model, args, value[1] if self._has_aux else None))

    def write_back(self, result: tuple[jax.Array, Any]) -> Any:
        """Makes the loss's changes in the caller's objects, and returns what it returned."""
        loss, (graph, variables) = result
        with nnx.merge_context(_TAG, False) as context:
            _, _, aux = context.merge(graph, variables)
        return (loss, aux) if self._has_aux else loss


@contextlib.contextmanager
def pure_loss(
    loss_fn: Callable[..., Any], model: Any, args: tuple[Any, ...], params: PyTree, has_aux: bool
) -> Iterator[PureLoss]:
    """The loss, to be traced once and written back before the context ends."""
    with nnx.update_context(_TAG):
        yield PureLoss(loss_fn, model, args, params, has_aux)
