"""Stands in for `optax`: the same names and the same states, on gradtx's engine.

`python -m gradtx.optax train.py`, or `install()`, swaps it in for a whole program, and `from gradtx
import optax` for one module. What gradtx does not implement, such as the
losses, is Optax's own object.
"""

import sys as _sys
import typing as _typing

from gradtx._optax.explaining import explain as explain
from gradtx._optax.installing import install as install
from gradtx._optax.installing import uninstall as uninstall

if _typing.TYPE_CHECKING:
    from optax import *  # noqa: F403
else:
    from gradtx._optax.modules import stand_in_for_optax as _stand_in_for_optax

    _stand_in_for_optax(_sys.modules[__name__])
