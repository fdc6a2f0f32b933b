"""Giving different parameters different transforms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain.chain import as_transform
from gradtx._chain.conflicts import check_conflicts
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Link
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec import numerics
from gradtx._spec.arguments import Flag, wrong_type
from gradtx._spec.errors import Misuse, nearest, quoted
from gradtx._spec.selectors import Selector, evaluate, per_position
from gradtx._spec.trees import Tree
from gradtx._spec.values import Value, constructor
from gradtx._storage.leaf import Leaf


class Labeller(Value):
    """A function from parameters to labels, which can check its own result."""

    def check_start(self, flow: Flow) -> None:
        """Raises `Misuse` if a new run should not start with its labels for these leaves."""


class Partition(Wrapper):
    transforms: tuple[tuple[Hashable, Transform], ...]
    labels: Any
    default: Hashable = None
    narrow_extra: bool = False
    may_be_empty: bool = False

    reads_updates = False
    _acts_alone = True

    def groups(self) -> dict[Hashable, Transform]:
        return dict(self.transforms)

    def _links(self) -> tuple[Link, ...]:
        return tuple(link._replace(span=0) for link in super()._links())

    def check_start(self, flow: Flow) -> None:
        if isinstance(self.labels, Labeller):
            self.labels.check_start(flow)

    def routes(self, tree: Tree) -> Sequence[Hashable]:
        by_selectors = _is_selector_table(self.labels)
        labels = (
            self._select(tree) if by_selectors else per_position(self.labels, tree, "the labels")
        )
        return [self.default if label is None else label for label in labels]

    def divide(self, flow: Flow) -> dict[Hashable, Flow]:
        labels, known = self.routes(flow.shown), [label for label, _ in self.transforms]
        if strays := [i for leaf in flow.leaves for i in leaf.members if labels[i] not in known]:
            label = labels[strays[0]]
            paths = quoted(flow.tree.paths[i] for i in strays if labels[i] == label)
            if label is None:
                raise Misuse(f"no group takes {paths}. Select them, or name a `default` group.")
            raise Misuse(f"the label {label!r} of {paths} is none of the groups {quoted(known)}.")
        return {
            label: flow.narrowed([found == label for found in labels], self.narrow_extra)
            for label, _ in self.transforms
        }

    def plan(self, flow: Flow) -> Any:
        self.divide(flow)  # A leaf without a group is the more telling error, so it comes first.
        labels, paths = self.routes(flow.shown), flow.tree.paths
        unused = [label for label, _ in self.transforms if label not in (*labels, self.default)]
        if unused and flow.leaves and not self.may_be_empty:
            near = nearest(str(unused[0]), paths)
            raise Misuse(f"no parameter is in the group {quoted(unused)}. Nearest paths: {near}.")
        return {}

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        programs, done, new = inner.node.groups, dict[tuple[int, ...], Leaf](), {}
        if set(state) != set(programs):
            raise Misuse(f"its groups are {quoted(programs)}, but the state's {quoted(state)}.")
        for label, part in self.divide(flow).items():
            part, new[label] = programs[label].run(part, state[label])
            done |= {leaf.members: leaf for leaf in part.leaves}
        return [done[leaf.members] for leaf in flow.leaves], new

    def _select(self, tree: Tree) -> list[Hashable]:
        chosen = {label: evaluate(selector, tree) for label, selector in self.labels.items()}
        claims = [[label for label in chosen if chosen[label][i]] for i in range(len(tree.values))]
        contested = [i for i, x in enumerate(claims) if len(x) > 1 and tree.values[i] is not None]
        if contested:
            rivals = claims[contested[0]]
            paths = quoted(tree.paths[i] for i in contested if claims[i] == rivals)
            raise Misuse(f"the groups {quoted(rivals)} overlap: each of them selects {paths}.")
        return [found[0] if found else None for found in claims]


class SetToZero(Rule):
    elementwise = True
    _traits = Trait.IS_FACTOR
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return jnp.full_like(g, numerics.no_change(g.dtype))


def _is_selector_table(labels: object) -> bool:
    return isinstance(labels, Mapping) and any(isinstance(x, Selector) for x in labels.values())


@constructor
def partition(
    transforms: Mapping[Any, Any],
    param_labels: Any,
    *,
    mask_compatible_extra_args: Flag = False,
    default: Any = None,
) -> Transform:
    """Routes each parameter to exactly one of several transforms.

    Each group sees only its own leaves, while stages before it see the whole tree. The state is
    nested by label, and a group's metrics are called `label/name`.

    Args:
        transforms: A transform for each label.
        param_labels: A selector for each label. Or, as in Optax, a tree of labels, a prefix of one,
            or a function that makes one.
        mask_compatible_extra_args: Also hide other groups' leaves in those keyword arguments of
            `update` that have the parameters' structure.
        default: The label of the leaves that get no other. With selectors, a group that is
            called "default" and has no selector is the default without saying so.

    Examples:
        >>> tx = gradtx.partition(
        ...     {"head": gradtx.adam(1e-2), "body": gradtx.sgd(1e-3)},
        ...     {"head": gradtx.select("head/*")},
        ...     default="body",
        ... )
        >>> state = tx.init({"head": {"w": jnp.ones(2)}, "trunk": jnp.ones(3)})
        >>> print(gradtx.metrics(state)["head/learning_rate"])
        0.01
    """
    if not isinstance(transforms, Mapping) or not transforms:
        raise wrong_type("partition: `transforms`", "a dict from labels to transforms", transforms)
    named = [] if default is None else [default]
    if _is_selector_table(param_labels):
        for label, selector in param_labels.items():
            if not isinstance(selector, Selector):
                raise wrong_type(f"partition: the entry for {label!r}", "a selector", selector)
        if default is None and "default" in transforms and "default" not in param_labels:
            default = "default"
        named, param_labels = [*named, *param_labels], dict(param_labels)
    for label in named:
        if label not in transforms:
            known = nearest(str(label), map(str, transforms))
            raise ValueError(f"partition: there is no group {label!r}. The nearest are {known}.")
    groups = tuple((k, as_transform(tx, f"partition, group {k!r}")) for k, tx in transforms.items())
    result = Partition(groups, param_labels, default, mask_compatible_extra_args)
    check_conflicts(result._program)
    return result


@constructor
def multi_transform(
    transforms: Mapping[Any, Any],
    param_labels: Any,
    *,
    mask_compatible_extra_args: Flag = False,
    default: Any = None,
) -> Transform:
    """Optax's older name for `partition`."""
    return partition(
        transforms,
        param_labels,
        mask_compatible_extra_args=mask_compatible_extra_args,
        default=default,
    )


@constructor
def set_to_zero() -> Transform:
    """Turns every gradient into an update of zero. As a group, it freezes its parameters."""
    return SetToZero()
