"""One array on its way from gradient to update, and the work that is still to be done on it.

A stage does not compute a leaf's new value. It appends an `Operation` with `Leaf.defer`. Once a
value is really needed, `compute` hands all the leaf's operations to a back end as one function.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends import tiles
from gradtx._backends.jobs import Arguments, Backend, Job, Operand, Result
from gradtx._backends.memory import on_device
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import NO_PARAMS, Misuse
from gradtx._spec.values import Value
from gradtx._storage.layout import Layout

Arrays = dict[str, PyTree]
"""By name, what an operation keeps in the state: an array, or a tuple of them."""


_NOTHING: Arrays = {}  # Shared, since each object brings Python's next garbage collection nearer.


class Holds(enum.Enum):
    ABSENT = enum.auto()
    """The leaf has no gradient, so its parameter and slots stay as they are."""
    UPDATE = enum.auto()
    """Its value is the gradient, or what the stages so far have made of it."""
    APPLIED = enum.auto()
    """Its value is the new parameter."""


class Operation(Value):
    """A step in a leaf's function. Its fields are static, and equal operations share a trace."""

    elementwise: ClassVar[bool] = True
    """Whether it treats each element on its own, or reduces only through a `LeafView`."""
    reports: ClassVar[bool] = False
    """Whether it writes a small result, such as a norm, that replaces no stored array."""

    def __call__(self, leaf: "Leaf", stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        """The leaf's next value, and the new values of those `stored` arrays that change."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False, slots=True)
class Work:
    """An operation that has been deferred, and, once it has run, its results."""

    operation: Operation
    leaf: "Leaf"
    """The leaf as it was before, with any earlier work."""
    stored: Arrays
    inputs: Any
    written: Arrays | None = None
    output: jax.Array | None = None
    """Known only for the last operation of a function."""


class Leaf(NamedTuple):
    """While `init` lays out the state, a leaf has only its members and its layout."""

    members: tuple[int, ...]
    """The positions in the tree that it stands for; several when it is a stack."""
    layout: Layout
    holds: Holds = Holds.ABSENT
    array: Any = None
    """The value before widening and scaling. It is out of date while there is `work`."""
    factor: jax.Array | None = None
    """A scalar by which `array` is still to be multiplied. Holding it back lets a loss scale and a
    clip become one product, and a norm read the gradient as it came."""
    param: Any = None
    to_master_weight: jax.tree_util.Partial | None = None
    """Turns `param` into the more exact one that stages see."""
    rows: jax.Array | None = None
    """For a row-sparse leaf, the distinct rows that `array` and `param` hold."""
    present: jax.Array | None = None
    """For each member, whether it has a gradient, where only the run can tell."""
    touched: jax.Array | None = None
    """The rows of a dense leaf that take part in this step."""
    shard_index: Any = None
    """Inside a leaf's function, which of the parameter's equal parts this is, if it is cut up."""
    work: Work | None = None
    backend: Backend = Backend()
    used_keywords: frozenset[str] = frozenset()
    """Those keyword arguments of `update` that have already gone into its value."""

    @property
    def active(self) -> bool:
        """Whether it holds a gradient or an update, which stages act on."""
        return self.holds is Holds.UPDATE

    @property
    def value(self) -> jax.Array:
        """The gradient or update, in float32 or wider. Reading it runs the deferred work."""
        leaf = self if self.work is None else compute([self])[0]
        return numerics.scaled(leaf.array, leaf.factor, leaf.layout.wide)

    @property
    def output(self) -> jax.Array | None:
        """The new parameter or the update, whichever it holds."""
        return self.value if self.active else compute([self])[0].array

    @property
    def operand(self) -> Operand:
        """Its value as a back end's reductions take it. Its work must have been done."""
        return Operand(self.array, self.factor, self.layout.wide, self.members)

    @property
    def exact_param(self) -> Any:
        if self.to_master_weight is None:
            return self.param
        return jax.tree.map(on_device, self.to_master_weight)(self.param)

    @property
    def wide_param(self) -> jax.Array:
        if self.param is None:
            raise Misuse(NO_PARAMS)
        return numerics.cast(self.exact_param, self.layout.wide)

    def with_value(self, value: jax.Array | None, holds: Holds = Holds.UPDATE) -> "Leaf":
        """The leaf with another value. With `None` it is absent."""
        holds = Holds.ABSENT if value is None else holds
        return self._replace(holds=holds, array=value, factor=None, work=None)

    def defer(
        self,
        operation: Operation,
        inputs: Any = None,
        stored: Arrays | None = None,
        holds: Holds = Holds.UPDATE,
    ) -> "Leaf":
        """The leaf as it will be after `operation`."""
        return self._replace(holds=holds, work=Work(operation, self, stored or _NOTHING, inputs))

    def written(self) -> Arrays:
        """What its last operation has written. Asking runs the deferred work."""
        assert self.work
        if self.work.written is None:
            compute([self])
        return self.work.written or {}

    def map(self, function: Callable[..., jax.Array], *inputs: Any) -> "Leaf":
        """The leaf with the update `function(update, *inputs)`, which is deferred."""
        return self.defer(_Map(function), inputs) if self.active else self

    def masked(self, where: jax.Array | None) -> "Leaf":
        """The leaf with an update that changes nothing outside `where`."""
        return self if where is None else self.map(mask_update, where)

    def applied(self) -> "Leaf":
        """The leaf with its update added to its parameter."""
        return self.defer(_APPLY, holds=Holds.APPLIED) if self.active else self

    def narrowed(self, dtype: np.dtype) -> "Leaf":
        """The leaf with its update in `dtype`."""
        if not self.active:
            return self
        if self.work is None:
            is_ready = self.factor is None and self.array.dtype == dtype
        else:
            is_ready = dtype == self.layout.wide
        return self if is_ready else self.defer(_narrow(dtype))

    def unpadded(self) -> jax.Array | None:
        """Where the leaf holds real elements, not the padding of shards or rows."""
        layout = self.layout
        if self.rows is not None:
            return (self.rows < layout.shape[0]).reshape(-1, *[1] * (len(layout.shape) - 1))
        size = layout.of_one_layer.size
        if layout.shard_axis is None or size % layout.shards == 0:
            return None
        length = layout.part[-1]
        counts = np.clip(size - length * np.arange(layout.shards), 0, length).astype(np.uint32)
        starts = jnp.zeros(layout.lead + layout.layers, jnp.uint32)
        indices = tiles.gradtx_progression(starts, np.uint32(1), (length,))
        return indices < jnp.asarray(counts)[self.shard_index % layout.shards]


def mask_update(update: jax.Array, where: jax.Array | None) -> jax.Array:
    return numerics.select(where, update, numerics.no_change(update.dtype))


class _Map(Operation):
    function: Callable[..., jax.Array]

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        return self.function(leaf.value, *inputs), {}


class _Apply(Operation):
    def __call__(self, leaf: Leaf, stored: Arrays, inputs: None) -> tuple[jax.Array, Arrays]:
        return numerics.cast(leaf.wide_param + leaf.value, leaf.layout.dtype), {}


class _Narrow(Operation):
    dtype: np.dtype

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: None) -> tuple[jax.Array, Arrays]:
        return numerics.cast(leaf.value, self.dtype), {}


_APPLY, _narrow = _Apply(), functools.cache(_Narrow)


class _Composition(NamedTuple):
    """A leaf's operations, one after another, each with the layout that it was deferred on."""

    steps: tuple[tuple[Operation, Layout], ...]
    parts: int = 1
    """Into how many parts the parameter's first axis is cut, if it takes one at a time."""

    def for_layers(self, size: int) -> "_Composition":
        steps = [(x, layout.replace(shape=(size, *layout.shape[1:]))) for x, layout in self.steps]
        return _Composition(tuple(steps), parts=self.steps[0][1].shape[0] // size)

    def __call__(self, arguments: Arguments) -> Result:
        value, factor, written = arguments.value, arguments.factor, []
        steps = zip(self.steps, arguments.stored, arguments.inputs, strict=True)
        for (operation, layout), stored, (inputs, context) in steps:
            leaf = Leaf((), layout, Holds.UPDATE, value, factor, *context)
            if arguments.layer is not None:
                first = 0 if leaf.shard_index is None else leaf.shard_index * self.parts
                leaf = leaf._replace(shard_index=first + arguments.layer)
            (value, new), factor = operation(leaf, stored, inputs), None
            written.append(new)
        return value, tuple(written)


def compute(leaves: Iterable[Leaf]) -> list[Leaf]:
    """The same leaves, with their deferred work done."""
    leaves = list(leaves)
    waiting = [x for x in leaves if x.work is not None and x.work.output is None]
    for leaf, (output, written) in _run(waiting):
        works = pending(leaf)
        works[-1].output = output
        for work, new in zip(works, written, strict=True):
            work.written = new or _NOTHING
    return [x if x.work is None else x.with_value(x.work.output, x.holds) for x in leaves]


def _run(leaves: list[Leaf]) -> Iterator[tuple[Leaf, Result]]:
    groups = collections.defaultdict(list)
    for leaf in leaves:
        groups[leaf.backend.queue].append(leaf)
    for group in groups.values():
        yield from zip(group, group[0].backend.run(map(_job, group)), strict=True)


def pending(leaf: Leaf) -> list[Work]:
    """The work that is still to be done on a leaf, in order."""
    assert leaf.work
    works = [leaf.work]
    while (earlier := works[0].leaf.work) is not None and earlier.output is None:
        works.insert(0, earlier)
    return works


def _job(leaf: Leaf) -> Job:
    works = pending(leaf)
    first = works[0].leaf
    value, factor = first.array, first.factor
    if first.work is not None:
        value, factor = first.work.output, None
    stored, inputs, steps = [], [], []
    for work in works:
        then = work.leaf
        stored.append(work.stored)
        index = lax.axis_index(then.layout.axes) if then.layout.axes else None
        context = then.param, then.to_master_weight, then.rows, then.present, then.touched, index
        inputs.append((work.inputs, context))
        steps.append((work.operation, then.layout))
    arguments = Arguments(value, factor, leaf.param, tuple(stored), inputs)
    elementwise = all(work.operation.elementwise for work in works)
    return Job(
        _Composition(tuple(steps)),
        arguments,
        leaf.members,
        leaf.backend,
        elementwise,
        leaf.holds is Holds.APPLIED,
        any(work.operation.reports for work in works),
    )
