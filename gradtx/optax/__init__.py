"""Stands in for `optax`: the same names and the same states, on gradtx's engine.

`from gradtx import optax` is the whole migration. What gradtx does not implement, such as the
losses, is Optax's own object.
"""

import contextlib as _contextlib
import importlib.metadata as _metadata
import importlib.util as _util
import re as _re
import sys as _sys
import typing as _typing

_OLDEST = "0.2.8"


def _numbers(version: str) -> list[int]:
    return [int(n) for n in _re.findall(r"\d+", version)[:3]]


if _util.find_spec("optax") is None:
    raise ModuleNotFoundError(
        "gradtx.optax needs Optax. Install gradtx with the extra: `gradtx[optax]`.", name="optax"
    )

# This comes before Optax is imported, which an old one does not survive on a new JAX.
with _contextlib.suppress(_metadata.PackageNotFoundError):
    if _numbers(_found := _metadata.version("optax")) < _numbers(_OLDEST):
        raise ImportError(
            f"gradtx.optax needs Optax {_OLDEST} or later, but {_found} is installed. Upgrade it: "
            f"`pip install 'optax>={_OLDEST}'`."
        )

if _typing.TYPE_CHECKING:
    from optax import *  # noqa: F403
else:
    from gradtx._optax.modules import stand_in_for_optax as _stand_in_for_optax

    _stand_in_for_optax(_sys.modules[__name__])
