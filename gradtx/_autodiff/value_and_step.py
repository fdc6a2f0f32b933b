"""Differentiating and stepping in one call, so that the gradient never exists all at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from gradtx._autodiff.explanation import Explanation, measurement
from gradtx._autodiff.gradients import Gradients
from gradtx._autodiff.jitting import JittedStep
from gradtx._autodiff.keywords import check_keywords
from gradtx._backends.listing import Listing
from gradtx._chain.chain import as_transform
from gradtx._chain.plans import over_arrays
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Flag, Function, PyTree, check_argument
from gradtx._spec.errors import blaming
from gradtx._spec.trees import Tree, is_array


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

    def explain(self, params: PyTree, state: Any, *args: Any, **extra: Any) -> Explanation:
        """When each gradient is released, and how much memory that saves. Print the result.

        It is a dict from each parameter's path to a sentence, which starts with "released", "kept"
        or "unused". Its `bytes` are what the compiler needs for the donated step, and its
        `plain_bytes` what it needs for `jax.value_and_grad` and `tx.step`, donated too.

        Nothing runs, so the arguments may be abstract, and nothing is compiled until the result is
        printed or a figure is read. For a chain with `data_parallel`, call it inside the map. There
        it gives only the sentences.
        """
        found: list[tuple[dict[int, str], list[int]]] = []

        def trace(arguments: Any) -> Any:
            results, gradients = self._run(*arguments)
            found.append((gradients.notes, list(gradients.by_position)))
            arrays = [x for x in jax.tree.leaves(results) if is_array(x)]
            return list(gradients.by_position.values()), arrays

        arguments = params, state, args, extra
        of_arrays, arrays = over_arrays(trace, arguments)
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

        def results_of(release: bool, *arguments: Any) -> tuple[Any, PyTree, Any]:
            return self._run(*arguments, release=release)[0]

        ours, plain = functools.partial(results_of, True), functools.partial(results_of, False)
        return Explanation(sentences, measurement(ours, arguments), measurement(plain, arguments))

    def _run(
        self,
        params: PyTree,
        state: Any,
        args: tuple[Any, ...],
        extra: dict[str, Any],
        *,
        release: bool = True,
    ) -> tuple[tuple[Any, PyTree, Any], Gradients]:
        def loss_of(params: PyTree) -> Any:
            return self._loss_fn(params, *args)

        with blaming("value_and_step"):
            check_keywords(self._loss_fn, 1 + len(args), self._tx._program, extra)
        gradients = Gradients(loss_of, params, self._tx, state, self._has_aux, release)
        params, state = gradients.step(gradients.grads, params, extra)
        return (gradients.value, params, state), gradients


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
        loss as `value=`. `f.jit()` is that function compiled, with the parameters and the state
        donated. With the same arguments as `f`, `f.explain` says for each leaf when its gradient is
        released, and how many bytes the step needs.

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
