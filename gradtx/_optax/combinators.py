"""Optax's functions that take other transforms. Each makes one flat chain of them, if it can."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import optax

from gradtx._chain.chain import Chain, as_transform, checked, links_of, scoped
from gradtx._chain.foreign import GradientTransformation
from gradtx._chain.program import Node
from gradtx._chain.transform import Transform
from gradtx._optax import original
from gradtx._optax.adapter import Adapter, LeftToOptax, Part, as_inner, drop_in, left_to_optax
from gradtx._optax.constructors import on_engine
from gradtx._optax.shapes import Groups, Native, Pending, Series, Shape, Unchanged, Wrapping
from gradtx._optax.stand_ins import in_place_of
from gradtx._optax.window import Window
from gradtx._optimizers.schedule_free import schedule_free as our_schedule_free
from gradtx._spec.arguments import PyTree
from gradtx._spec.selectors import for_functions, is_function, one_layer_each
from gradtx._spec.trees import Tree
from gradtx._spec.values import Call, Reduced
from gradtx._transforms import groups
from gradtx._wrappers import accumulation, guards, masking
from gradtx._wrappers.accumulation import Accumulate

Built = tuple[Transform, Shape]

_set_to_zero = on_engine(original.set_to_zero, "set_to_zero")

HOLDS_FOREIGN = "it holds a part of Optax's, which expects Optax's own wrapper"


def part_of(given: Any) -> Part:
    tx = as_transform(given, "gradtx.optax")
    if isinstance(tx, Adapter):
        return tx.part
    if tx._shows_stages:
        return Part(tx, Native(tx), _pending, given, is_ours=True)
    # Optax hands keywords only to the transforms that say they take them.
    pair = optax.with_extra_args_support(given)
    tx = tx if pair is given else GradientTransformation(pair.init, _without_keywords(given))
    return Part(tx, Unchanged(), _pending, given, is_foreign=True, twin=pair)


def _pending(params: PyTree) -> Pending:
    return Pending()


def _without_keywords(tx: Any) -> Callable[..., Any]:
    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        return tx.update(updates, state, params)

    update.__qualname__ = getattr(tx.update, "__qualname__", update.__qualname__)
    return update


def _wrapped(
    title: str,
    theirs: Callable[..., Any],
    inner: Iterable[Any],
    build: Callable[..., Built],
    same_as_optax: bool = False,
) -> Any:
    """`theirs(*inner)`, with the stages and the shape that `build(*parts)` gives.

    A foreign part expects Optax's placeholders for hidden leaves, so there Optax's wrapper stays.
    `same_as_optax` says that the two wrappers give the same results for float32 leaves.
    """
    inner = list(inner)
    by_optax, parts = theirs(*inner), list(map(part_of, inner))
    if any(part.is_foreign for part in parts):
        return left_to_optax(by_optax, title, HOLDS_FOREIGN, inner)
    is_ours = any(part.is_ours for part in parts)
    try:
        tx, shape = build(*parts)
    except (TypeError, ValueError) as error:
        if is_ours:
            raise
        return left_to_optax(by_optax, title, str(error), inner)
    template = theirs(*(original.identity()._replace(init=cast(Any, x.template)) for x in parts))
    fallback = theirs(*map(as_inner, inner))
    is_same = same_as_optax and not any(map(_has_mask_function, parts))
    twin = _twin(theirs, parts) if is_same else None
    return drop_in(Part(tx, shape, template.init, fallback, is_ours, twin=twin), title, inner)


def _series(
    title: str, theirs: Callable[..., Any], given: Sequence[Any], names: Sequence[str] = ()
) -> Any:
    by_optax, parts = theirs(*given), list(map(part_of, given))
    is_ours = any(part.is_ours for part in parts)
    if all(isinstance(part.shape, Unchanged) for part in parts):
        return left_to_optax(by_optax, title, "none of its parts is gradtx's", given)
    try:
        tx = checked(links_of((part.tx for part in parts), title))
    except (TypeError, ValueError) as error:
        if is_ours:
            raise
        return left_to_optax(by_optax, title, str(error), given)
    # A stage of ours that keeps nothing has no entry, so adding it changes no checkpoint.
    kept = [not isinstance(x.shape, Native) or bool(x.tx._program.state_names) for x in parts]
    positions = itertools.count()
    keys = tuple(
        None if not has_entry else names[i] if names else next(positions)
        for i, has_entry in enumerate(kept)
    )

    def template(params: PyTree) -> dict[Any, Any] | tuple[Any, ...]:
        states, nodes = {}, list(tx._program.walk())
        for key, part in zip(keys, parts, strict=True):
            own, nodes = nodes[: len(part.tx._links())], nodes[len(part.tx._links()) :]
            if key is not None:
                states[key] = part.template(_as_seen_by(own, params))
        return states if names else tuple(states.values())

    shape = Series(tuple(part.shape for part in parts), keys, named=bool(names))
    is_foreign = any(part.is_foreign for part in parts)
    fallback = theirs(*map(as_inner, given))
    twin = _twin(theirs, parts)
    return drop_in(Part(tx, shape, template, fallback, is_ours, is_foreign, twin), title, given)


def _has_mask_function(part: Part) -> bool:
    """Inside Optax's wrappers, it would see only the group's leaves."""
    fields = [node.stage.fields() for node in part.tx._program.everything()]
    return any(is_function(own.get(name)) for own in fields for name in ("mask", "labels"))


def _twin(theirs: Callable[..., Any], parts: Sequence[Part]) -> Any:
    return None if any(x.twin is None for x in parts) else theirs(*(x.twin for x in parts))


def _as_seen_by(nodes: Sequence[Node], params: PyTree) -> PyTree:
    """Optax's own masks have to see one layer, where those of these stages do."""
    layers = nodes[0].scope.layers if nodes else None
    return params if layers is None else for_functions(one_layer_each(Tree(params), layers))


@in_place_of(original.chain)
def chain(*args: Any) -> Any:
    return _series("chain", original.chain, args)


@in_place_of(original.named_chain)
def named_chain(*args: tuple[str, Any]) -> Any:
    names, given = [name for name, _ in args], [tx for _, tx in args]

    def theirs(*txs: Any) -> Any:
        return original.named_chain(*zip(names, txs, strict=True))

    return _series("named_chain", theirs, given, names)


def _around(tx: Transform, part: Part, field: str) -> Built:
    return tx, Wrapping(tx._links()[0].stage, part.shape, field)


@in_place_of(original.masked)
def masked(inner: Any, mask: Any, **options: Any) -> Any:
    def theirs(tx: Any) -> Any:
        return original.masked(tx, mask, **options)

    def build(part: Part) -> Built:
        return _around(masking.masked(part.tx, mask, **options), part, "inner_state")

    return _wrapped("masked", theirs, [inner], build, same_as_optax=True)


@in_place_of(original.freeze)
def freeze(mask: Any) -> Any:
    return masked(_set_to_zero(), mask)


@in_place_of(original.apply_if_finite)
def apply_if_finite(inner: Any, max_consecutive_errors: int) -> Any:
    def theirs(tx: Any) -> Any:
        return original.apply_if_finite(tx, max_consecutive_errors)

    def build(part: Part) -> Built:
        tx = guards.apply_if_finite(part.tx, max_consecutive_errors)
        return _around(tx, part, "inner_state")

    return _wrapped("apply_if_finite", theirs, [inner], build)


@in_place_of(original.partition)
def partition(transforms: Any, param_labels: Any, **options: Any) -> Any:
    labels = list(transforms)

    def theirs(*txs: Any) -> Any:
        return original.partition(dict(zip(labels, txs, strict=True)), param_labels, **options)

    def build(*parts: Part) -> Built:
        by_label = {label: (x.tx, x.shape) for label, x in zip(labels, parts, strict=True)}
        txs = {label: tx for label, (tx, _) in by_label.items()}
        tx = groups.partition(txs, param_labels, **options)
        return tx.replace(may_be_empty=True), Groups(by_label)

    return _wrapped("partition", theirs, transforms.values(), build, same_as_optax=True)


@in_place_of(original.selective_transform)
def selective_transform(optimizer: Any, *, freeze_mask: Any) -> Any:
    def labels(params: PyTree) -> PyTree:
        return jax.tree.map(lambda is_frozen: "freeze" if is_frozen else "train", freeze_mask)

    return partition({"train": optimizer, "freeze": _set_to_zero()}, labels)


@in_place_of(original.schedule_free)
def schedule_free(base_optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    def theirs(tx: Any) -> Any:
        return original.schedule_free(as_inner(tx), *args, **kwargs)

    def build(part: Part) -> Built:
        tx = our_schedule_free(part.tx, *args, **kwargs)
        stage = tx._links()[-1].stage
        return tx, Wrapping(stage, part.shape, "base_optimizer_state", comes_last=True)

    return _wrapped("schedule_free", theirs, [base_optimizer], build)


class MultiSteps(original.MultiSteps):
    __doc__ = original.MultiSteps.__doc__
    __module__ = "gradtx.optax"
    __signature__ = inspect.signature(original.MultiSteps)

    def __init__(self, opt: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(opt, *args, **kwargs)

        def theirs(tx: Any) -> Any:
            steps = original.MultiSteps(tx, *args, **kwargs)
            return optax.GradientTransformationExtraArgs(steps.init, cast(Any, steps.update))

        def build(part: Part) -> Built:
            stage = accumulation.MultiSteps(part.tx, *args, **kwargs)._links()[0].stage
            if cast(Accumulate, stage).should_skip:
                raise ValueError(
                    "MultiSteps: with `should_skip_update_fn`, use `gradtx.MultiSteps` round "
                    "gradtx's own stages."
                )
            tx = Chain(scoped(Window(**stage.fields()), part.tx, "MultiSteps"))
            return _around(tx, part, "inner_opt_state")

        self._pair = _wrapped("MultiSteps", theirs, [opt], build)
        self._call = call = Call("MultiSteps", (opt, *args), kwargs, package="gradtx.optax")
        as_pair = operator.methodcaller("gradient_transformation")
        self._pair.pickle_as(lambda: (as_pair, (Reduced(*cast(Any, call.reduce())),)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._call.reduce() if type(self) is MultiSteps else super().__reduce_ex__(protocol)

    def init(self, params: PyTree) -> Any:
        return self._pair.init(params)

    def update(self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return self._pair.update(updates, state, params, **extra)

    def step(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """`update` and `apply_updates` in one, and much cheaper within a window."""
        return as_transform(self, "MultiSteps").step(grads, state, params, **extra)

    def gradient_transformation(self) -> Any:
        if self._transform:
            return self._pair
        subclassed = LeftToOptax("MultiSteps", "a subclass has methods of its own", ())
        note = getattr(self._pair.update, "left_to_optax", subclassed)
        return left_to_optax(super().gradient_transformation(), *note)

    @property
    def _transform(self) -> Adapter | None:
        """The adapter, unless a subclass has methods of its own."""
        own = type(self).init, type(self).update
        is_unchanged = own == (MultiSteps.init, MultiSteps.update)
        return getattr(self._pair, "_transform", None) if is_unchanged else None
