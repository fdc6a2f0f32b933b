"""Optax's names for types, so that annotations keep working."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax

from gradtx._chain.foreign import GradientTransformation

# A pytree may be made of any registered class, which no narrower type can say.
ArrayTree: TypeAlias = Any
OptState: TypeAlias = Any
Params: TypeAlias = Any
Updates: TypeAlias = Any
MaskOrFn: TypeAlias = Any

Schedule: TypeAlias = Callable[[jax.typing.ArrayLike], jax.typing.ArrayLike]
ScalarOrSchedule: TypeAlias = float | jax.Array | Schedule

# Every transform of ours takes further keywords, and hands on those that a function accepts.
GradientTransformationExtraArgs: TypeAlias = GradientTransformation


class EmptyState(NamedTuple):
    """The state of a `GradientTransformation` that keeps nothing."""


class TransformInitFn(Protocol):
    """The type of `init`."""

    def __call__(self, params: Params) -> OptState: ...


class TransformUpdateFn(Protocol):
    """The type of `update`."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None
    ) -> tuple[Updates, OptState]: ...


class TransformUpdateExtraArgsFn(Protocol):
    """The type of an `update` that takes further keywords."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]: ...
