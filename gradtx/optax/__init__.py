"""Stands in for `optax`: the same names and the same states, on gradtx's engine.

`from gradtx import optax` is the whole migration. What gradtx does not implement, such as the
losses, is Optax's own object.
"""

import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from optax import *  # noqa: F403
else:
    from gradtx._optax.modules import stand_in_for_optax as _stand_in_for_optax

    _stand_in_for_optax(_sys.modules[__name__])
