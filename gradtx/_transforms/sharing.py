"""Asking the devices of a mesh to share out the matrices of later rules."""

from collections.abc import Hashable

from gradtx._chain.chain import Recipe, scoped
from gradtx._chain.flow import Scope
from gradtx._chain.stage import Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import AxisNames
from gradtx._spec.values import constructor


class ShardMatrices(Wrapper):
    axes: tuple[Hashable, ...]

    stateless = True
    reads_updates = False

    def configure(self, scope: Scope) -> Scope:
        return scope._replace(shared_over=self.axes)


@constructor
def shard_matrices(shard_over: AxisNames) -> Transform:
    """Assigns each matrix of the rules after it to one device, balancing the devices' work.

    It applies to rules that need whole arrays, such as Muon, SOAP, Adafactor and yours. Results
    and state are the same as without it, up to rounding, and the parameters may be sharded in any
    way. It takes effect under `jit`. `data_parallel` already does this for Muon and SOAP.

    Args:
        shard_over: An axis of the mesh, or a tuple of them. Inside a `pmap` or a `shard_map` over
            that axis, all devices must have the same gradient.
    """
    return _stage(shard_over)


def shared_out(optimizer: Transform, shard_over: AxisNames | None) -> Transform:
    """`optimizer` with its argument `shard_over`, which has no effect on later stages."""
    if shard_over is None:
        return optimizer
    return Recipe(scoped(_stage(shard_over), optimizer, "shard_over"))


def _stage(axes: AxisNames) -> ShardMatrices:
    return ShardMatrices(axes if isinstance(axes, tuple) else (axes,))
