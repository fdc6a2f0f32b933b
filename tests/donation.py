"""Seeing which buffers a step reuses."""

import re

import jax


def buffers(tree):
    """By path, the addresses of each array's shards."""
    return {
        path: [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
        for path, x in jax.tree.leaves_with_path(tree)
        if isinstance(x, jax.Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    }


def aliases(compiled):
    """For each result that reuses an argument, that argument. Both are counted in arrays."""
    header = compiled.as_text().partition("\n")[0]
    pairs = re.findall(r"\{(\d*)\}: \((\d+), \{\}, \w+-alias\)", header)
    return {int(result or 0): int(argument) for result, argument in pairs}
