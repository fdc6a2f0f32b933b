"""Joining a backward pass on Explicit axes to stages that run with those axes turned to Auto."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec, use_abstract_mesh

from gradtx._autodiff.backward import BackwardPass, Consumer
from gradtx._spec import compat
from gradtx._spec.arguments import PyTree


class ExplicitPass:
    """Runs a `BackwardPass` on the axes that it was traced on, from inside `with_auto_axes`.

    `outside` are the arguments of that call, and `inside` the same as the stages get them.
    """

    def __init__(
        self, backward: BackwardPass, mesh: AbstractMesh, outside: PyTree, inside: PyTree
    ) -> None:
        self._backward, self._mesh = backward, mesh
        pairs = zip(jax.tree.leaves(inside), jax.tree.leaves(outside), strict=True)
        self._pairs = {id(x): (x, y) for x, y in pairs}  # It holds `x`, to keep its id taken.

    def outside(self, x: object) -> Any:
        """The argument that `x` stands for, or `None` if a stage has computed it."""
        return self._pairs.get(id(x), (None, None))[1]

    def run(
        self, consumers: dict[int, Consumer], after: list[jax.Array], notes: dict[int, str]
    ) -> dict[int, Any]:
        auto = self._mesh.update(axis_types=_without_explicit(self._mesh.axis_types))
        with use_abstract_mesh(self._mesh):
            wrapped: Any = {at: _OnAutoAxes(x, auto, self) for at, x in consumers.items()}
            return self._backward.run(wrapped, _replicated(after), notes)


class _OnAutoAxes:
    """A consumer whose loop carries arrays on Explicit axes, and whose results are on Auto ones."""

    def __init__(self, consumer: Consumer, auto: Any, owner: ExplicitPass) -> None:
        self._consumer, self._auto, self._owner = consumer, auto, owner

    def _call(self, method: Any, *args: Any) -> Any:
        with use_abstract_mesh(self._auto):
            return method(*_replicated(args))  # On Auto axes this only changes the type.

    def whole(self, gradient: jax.Array, after: list[jax.Array]) -> Any:
        return self._call(self._consumer.whole, gradient, after)

    def why_not_by_layer(self) -> str | None:
        arrays = self.start()
        if any(x is None for x in arrays):
            return "on Explicit axes, a slot has been changed earlier in the step"
        if any(any(_spec(x)[:1]) for x in arrays):
            return "a slot is sharded along the layers"
        return self._call(self._consumer.why_not_by_layer)

    def start(self) -> list[jax.Array]:
        return list(map(self._owner.outside, self._consumer.start()))

    def layer(
        self, gradient: jax.Array, arrays: list[jax.Array], index: jax.Array
    ) -> tuple[Any, Any]:
        layers, results = self._call(self._consumer.layer, gradient, arrays, index)
        layers = {k: compat.reshard(x, _spec(arrays[k])) for k, x in layers.items()}
        return layers, _replicated(results)

    def finish(self, arrays: list[jax.Array], stacked: Any) -> Any:
        return self._call(self._consumer.finish, arrays, stacked)


def _spec(x: jax.Array) -> Any:
    return jax.typeof(x).sharding.spec


def _replicated(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: compat.reshard(x, PartitionSpec()), tree)


def _without_explicit(types: tuple[AxisType, ...]) -> tuple[AxisType, ...]:
    return tuple(AxisType.Auto if x == AxisType.Explicit else x for x in types)
