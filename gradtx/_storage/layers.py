"""Running a function of one parameter on each layer of a stacked leaf."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.tiles import gradtx_progression
from gradtx._storage.leaf import Arrays, Leaf

OnLayer = Callable[[Leaf, Arrays, jax.Array], tuple[jax.Array, Arrays]]
"""Takes one layer, its stored arrays and its number. Returns its value and what it writes."""


def why_no_stack(leaf: Leaf) -> str | None:
    """Why a leaf that a mask has selected cannot be taken layer by layer, and what to do."""
    if not leaf.layout.shape:
        return "it is a scalar, with no axis for its layers. Narrow the mask."
    if leaf.rows is not None:
        return "its gradient is `Rows`, which are no layers. Narrow the mask."
    if leaf.layout.user_axes:
        return (
            f"`shard_map` has cut it over {leaf.layout.user_axes}, perhaps across its layers. "
            "Narrow the mask, or run the optimizer outside the map, under `jit`."
        )
    return None


def each_layer(function: OnLayer, leaf: Leaf, stored: Arrays) -> tuple[jax.Array, Arrays]:
    """The stacked results. Each element draws the noise that it has in the whole leaf."""
    layout, (count,) = leaf.layout, leaf.layout.layers
    index = jnp.uint32(0 if leaf.shard_index is None else leaf.shard_index)
    # A back end may hand over the layers in several runs. Shards cut each layer instead.
    run, shard = (index, 0) if layout.shard_axis is None else divmod(index, layout.shards)
    numbers = gradtx_progression(run * count, np.uint32(1), (count,))

    def on_layer(value: jax.Array, arrays: Any, stored: Arrays, number: jax.Array) -> Any:
        layer = leaf.with_value(value)._replace(
            layout=layout.of_one_layer,
            to_master_weight=None,
            shard_index=number * layout.shards + shard,
            **arrays,
        )
        return function(layer, stored, number)

    @jax.jit
    def gradtx_each_layer(*arrays: Any) -> tuple[jax.Array, Arrays]:
        """Back ends know by this name that the call does not mix layers, whatever is inside."""
        return jax.vmap(on_layer)(*arrays)

    arrays = {"param": leaf.exact_param, "touched": leaf.touched}
    return gradtx_each_layer(leaf.value, arrays, stored, numbers)
