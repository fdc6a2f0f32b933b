"""Differentiating and stepping in one call, so that the gradient never exists all at once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._autodiff.backward import BackwardPass
from gradtx._autodiff.jitting import JittedStep
from gradtx._autodiff.scheduler import Scheduled, Scheduler
from gradtx._autodiff.trained import trained_leaves
from gradtx._backends.jobs import is_staging
from gradtx._backends.listing import Listing
from gradtx._backends.xla import Xla
from gradtx._chain.chain import as_transform
from gradtx._chain.plans import over_arrays
from gradtx._chain.program import Program
from gradtx._chain.traits import ANY_KEYWORD
from gradtx._chain.transform import Transform
from gradtx._inspect.metrics import loss_scales, scale_loss
from gradtx._spec.arguments import Flag, Function, PyTree, check_argument
from gradtx._spec.axes import Axes, tracks_variation, vary, varying_axes
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.trees import Tree, dtype_of, is_array


class TrainStep:
    """What `value_and_step` returns."""

    def __init__(self, loss_fn: Callable[..., Any], tx: Transform, has_aux: bool) -> None:
        self._loss_fn, self._tx, self._has_aux = loss_fn, tx, has_aux
        self.__name__ = getattr(loss_fn, "__name__", "value_and_step")

    def __call__(
        self, params: PyTree, state: Any, *args: Any, **extra: Any
    ) -> tuple[Any, PyTree, Any]:
        return self._run(params, state, args, extra)[0]

    def jit(self, **options: Any) -> JittedStep:
        """This step compiled, with each parameter and slot overwritten by its own new value.

        The parameters and the state are donated, so the arrays that you pass cannot be used again.
        `jax.jit(step, donate_argnums=(0, 1))` may give their buffers to the wrong results, such as
        an `aux` that is shaped like a weight, and then has to copy them.

        Args:
            options: Those of `jax.jit`, for the arguments `(params, state, *args)` and the results
                `(value, params, state)`. `donate_argnums` names further arguments to donate.
        """
        return JittedStep(self, self._loss_fn, options)

    def explain(self, params: PyTree, state: Any, *args: Any, **extra: Any) -> dict[str, str]:
        """For each parameter's path, when its gradient is released, or why it is kept.

        It only traces, so the arguments may be abstract. Each sentence starts with "released",
        "kept" or "unused". For a chain with `data_parallel`, call it inside the map.
        """
        found: list[tuple[dict[int, str], list[int]]] = []

        def trace(arguments: Any) -> Any:
            results, gradients, notes = self._run(*arguments)
            found.append((notes, list(gradients)))
            return list(gradients.values()), [x for x in jax.tree.leaves(results) if is_array(x)]

        of_arrays, arrays = over_arrays(trace, (params, state, args, extra))
        listing = Listing(jax.make_jaxpr(of_arrays)(arrays))
        (notes, positions), paths = found[0], Tree(params).paths
        results = listing.outputs[len(positions) :]
        read = {i for instruction in listing.needed_for(results) for i in instruction.inputs}
        sentences = {}
        for position, gradient in zip(positions, listing.outputs, strict=False):
            note = notes.get(position, "")
            if gradient in read and not note.startswith(("kept", "unused")):
                note = "kept: a stage needs the whole gradient, as to stack, shard or hand it on"
            sentences[paths[position]] = note or "unused: it is never computed"
        return sentences

    def _run(
        self, params: PyTree, state: Any, args: tuple[Any, ...], extra: dict[str, Any]
    ) -> tuple[tuple[Any, PyTree, Any], dict[int, Any], dict[int, str]]:
        """The results, the gradients by their positions, and what became of each."""
        tree, tx = Tree(params), self._tx
        with blaming("value_and_step"):
            _check_keywords(self._loss_fn, 1 + len(args), tx._program, extra)
            arrays, replica_axes = trained_leaves(tree), tx._program.replica_axes
        one = jnp.ones((), jnp.float32)
        scale = scale_loss(one, state) if loss_scales(state) else one

        def differentiate(arrays: dict[int, Any], scale: jax.Array) -> tuple[Any, dict[int, Any]]:
            def loss_of(arrays: dict[int, Any]) -> tuple[jax.Array, Any]:
                value = self._loss_fn(
                    tree.like([arrays.get(i, x) for i, x in enumerate(tree.values)]), *args
                )
                return self._loss_in(value), value

            # Or `shard_map` would sum the gradients, which is the work of `data_parallel`.
            arrays = {i: vary(x, replica_axes) for i, x in arrays.items()}
            loss, pull_back, value = jax.vjp(loss_of, arrays, has_aux=True)
            _check_is_per_replica(loss, replica_axes)
            seed = vary(scale.astype(loss.dtype), tuple(varying_axes(loss)))
            # For a complex parameter, JAX gives the conjugate of the direction of ascent.
            gradients = pull_back(seed)[0].items()
            return value, {i: jnp.conj(g) if jnp.iscomplexobj(g) else g for i, g in gradients}

        # Outside `jit` every array is computed, and so nothing could be saved.
        if is_staging():
            backward = BackwardPass(differentiate, arrays, scale)
            value, gradients, scheduler = backward.value, backward.gradients, Scheduler(backward)
        else:
            (value, gradients), scheduler = differentiate(arrays, jnp.asarray(scale)), None
        grads = tree.like([gradients.get(i) for i in range(len(tree.values))])
        extra = {"value": self._loss_in(value)} | extra
        if scheduler is None:
            return (value, *tx.step(grads, state, params, **extra)), gradients, {}
        with blaming("value_and_step"):
            backend = Scheduled(scheduler, Xla(tx._program.traces))
            new = tx._advance(grads, state, params, extra, True, backend)
        return (value, *new), gradients, scheduler.notes

    def _loss_in(self, value: Any) -> jax.Array:
        if self._has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            found = type(value).__name__
            raise TypeError(f"value_and_step: with `has_aux`, expected (loss, aux), not a {found}.")
        loss = value[0] if self._has_aux else value
        dtype = dtype_of(loss)
        if dtype is None or dtype.kind == "c" or np.shape(loss) != ():
            found = jax.typeof(loss).str_short() if is_array(loss) else f"a {type(loss).__name__}"
            raise TypeError(
                f"value_and_step: the loss must be a real floating-point scalar, but is {found}. "
                "To return more, pass `has_aux=True`."
            )
        return jnp.asarray(loss)


def _check_keywords(
    loss_fn: Callable[..., Any], positional: int, program: Program, names: Iterable[str]
) -> None:
    """Keywords go to the optimizer, so this refuses any that may be meant for the loss."""
    for name in names:
        free = _free_keywords(loss_fn, positional)
        is_read = name == "value" or name in program.keywords
        if name in free or (ANY_KEYWORD in free and not is_read):
            reason = f"the loss takes `{name}=` and would not get it"
        elif not is_read and ANY_KEYWORD not in program.keywords:
            reason = f"no stage reads `{name}=`"
        else:
            continue
        raise Misuse(
            f"keywords go to the optimizer, but {reason}. Pass the loss's arguments by position, "
            "or wrap it in a function that sets them."
        )


def _free_keywords(function: Callable[..., Any], positional: int) -> set[str]:
    """The keywords that a function takes after so many positional arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in callables have none.
        return set()
    return {
        ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name
        for i, p in enumerate(parameters)
        if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        or (p.kind is p.POSITIONAL_OR_KEYWORD and i >= positional)
    }


def _check_is_per_replica(loss: jax.Array, replica_axes: Axes) -> None:
    for axis in filter(tracks_variation, replica_axes):
        if axis not in varying_axes(loss):
            raise ValueError(
                f"value_and_step: the loss is already reduced over {axis!r}, and data_parallel "
                "would average its gradient again. Return each replica's own loss, and take "
                "`jax.lax.pmean` of the value afterwards."
            )


def value_and_step(loss_fn: Callable[..., Any], tx: Transform, has_aux: bool = False) -> TrainStep:
    """`jax.value_and_grad` and `tx.step` in one call, which releases each gradient once it is used.

    The results and the state are those of the two calls, for any model and any chain. Under `jit`,
    with the parameters and the state donated, layers that are stacked under `lax.scan` are updated
    one at a time inside the backward loop, and other leaves as their gradients arrive. A global
    clip or a guard needs the norm first, and so costs a second backward pass. The gradients of
    complex parameters are conjugated, so that they descend.

    Args:
        loss_fn: Takes `(params, *args)`, and returns the loss without any loss scale. The chain's
            scale is applied here.
        has_aux: `loss_fn` returns `(loss, aux)`.

    Returns:
        A function `f(params, state, *args, **extra)` that returns `(value, params, state)`. `value`
        is what `loss_fn` returns. `args` go to the loss, and `extra` to `tx`, which also gets the
        loss as `value=`. With the same arguments, `f.explain` says for each leaf when its gradient
        is released.

    Examples:
        >>> tx, w = gradtx.sgd(0.25), jnp.array(3.0)
        >>> train_step = gradtx.value_and_step(lambda w, y: (w - y) ** 2, tx).jit()
        >>> loss, w, state = train_step(w, tx.init(w), 1.0)
        >>> print(loss, w)
        4.0 2.0
    """
    if isinstance(loss_fn, Transform):
        raise TypeError("value_and_step: the order of the arguments is (loss_fn, tx).")
    loss_fn = check_argument(Function, loss_fn, "value_and_step: `loss_fn`")
    has_aux = check_argument(Flag, has_aux, "value_and_step: `has_aux`")
    return TrainStep(loss_fn, as_transform(tx, "value_and_step"), has_aux)
