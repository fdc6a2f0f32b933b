"""Row indices as a pytree leaf that can be moved, sliced and stacked, but not computed with.

`jax.tree.map(jnp.add, a, b)` and `psum` treat all leaves alike, and would add the indices of two
`Rows`. The only arrays on which JAX refuses arithmetic are typed keys, so indices travel as a kind
of key that draws no random numbers. JAX's errors print the dtype, whose name therefore has the fix.
"""

from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

_TAG = "Rows.indices: compute with .values alone"


def _not_random(*_: Any) -> NoReturn:
    raise TypeError("The indices of `Rows` are not a random key.")


_KIND = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
    name="gradtx_row_indices",
    tag=_TAG,
)


def is_sealed(x: object) -> bool:
    return _TAG in str(getattr(x, "dtype", ""))


def seal(indices: Any) -> Any:
    """Integers become sealed. Anything else is one of JAX's placeholders, and stays."""
    if not (hasattr(indices, "dtype") and jnp.issubdtype(indices.dtype, jnp.integer)):
        return indices
    if isinstance(indices, jax.ShapeDtypeStruct):
        return indices.update(dtype=jax.eval_shape(seal, np.int32(0)).dtype)
    if indices.dtype.itemsize > 4:
        indices = indices.clip(None if indices.dtype.kind == "u" else -(2**31), 2**31 - 1)
    return jax.random.wrap_key_data(indices.astype(np.uint32)[..., None], impl=_KIND)


def unseal(sealed: Any) -> Any:
    if isinstance(sealed, jax.ShapeDtypeStruct):
        return sealed.update(dtype=np.dtype(np.int32))
    return jnp.squeeze(jax.random.key_data(sealed), -1).astype(jnp.int32)
