"""Keeping the slots of later rules in fewer bytes."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp

from gradtx._chain.flow import Flow, Scope
from gradtx._chain.order import Place
from gradtx._chain.program import Node, States
from gradtx._chain.rule import Rule
from gradtx._chain.stage import Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import OneOf
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import Mask, OnLayers, evaluate
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage import nibbles as nibbles  # It registers "int4".
from gradtx._storage.formats import FORMATS


class CompressState(Wrapper):
    storage: str
    mask: Any = None

    stateless = True
    reads_updates = False

    def routes(self, tree: Tree) -> Sequence[bool] | None:
        return None if self.mask is None else evaluate(self.mask, tree)

    def check_order(self, place: Place) -> None:
        if not any(map(_has_slots_to_compress, place.governed)):
            for node in filter(_has_slots_to_compress, [*place.before, *place.after]):
                raise Misuse(
                    f"it compresses the stages after it, and so not the slots of {node.title}. Put "
                    "it directly before the optimizer. To compress some leaves, pass `mask=`."
                )
        super().check_order(place)

    def configure(self, scope: Scope) -> Scope:
        mask = OnLayers(self.mask, scope.layers)
        return scope._replace(formats=(*scope.formats, (mask, self.storage)))

    def plan(self, flow: Flow) -> States:
        self.routes(flow.shown)  # So that the error of a bad mask names this stage.
        return {}


def _has_slots_to_compress(node: Node) -> bool:
    slots = node.stage.slots().values() if isinstance(node.stage, Rule) else ()
    return any(not slot.exact for slot in slots)


class FormatName(OneOf):
    def __init__(self) -> None:
        """The options are whatever formats have been registered by the time of the check."""

    @property
    def options(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(FORMATS)

    def check(self, value: object, where: str) -> Any:
        return super().check(jnp.dtype(value).name if isinstance(value, type) else value, where)


@constructor
def compress_state(dtype: Annotated[Any, FormatName()], mask: Mask | None = None) -> Transform:
    """Stores the slots of the rules after it as "bfloat16", "int8" or "int4".

    Arithmetic stays float32. Rounding is stochastic, so that slow averages keep decaying. "int8"
    and "int4" add a scale of one or two bytes for every 32 elements of a row, and keep vectors and
    scalars in bfloat16. Complex slots, slots that are not shaped like their parameter, copies of
    the weights and foreign state stay uncompressed. `summary` shows what each leaf got.

    Args:
        mask: The leaves whose slots to compress; all by default.

    Examples:
        >>> tx = gradtx.chain(gradtx.compress_state("bfloat16"), gradtx.adam(1e-3))
        >>> print(tx.init(jnp.ones(8))["adam"]["nu"].dtype)
        bfloat16
    """
    return CompressState(dtype, mask)
