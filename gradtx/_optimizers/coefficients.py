"""The steps of Muon's iteration, as its arguments name them."""

from typing import Annotated, Any

import numpy as np

from gradtx._optimizers.orthogonal import Quintic
from gradtx._spec.arguments import DTypeName, Kind, Number, OneOf

STANDARD = (3.4445, -4.775, 2.0315)
_PRESETS = {
    "standard": STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    # Amsel et al., 2025, "The Polar Express", with the safety margin of 2% that they use.
    "polar_express": (
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    ),
}
_MARGIN = 1.02


class CoefficientsKind(Kind):
    def check(self, value: object, where: str) -> Any:
        if isinstance(value, str):
            return OneOf(*_PRESETS).check(value, where)
        table = np.asarray(value, object)
        if table.ndim not in (1, 2) or table.shape[-1] != 3 or not table.size:
            raise ValueError(f"{where} must have shape (3,) or (steps, 3), but has {table.shape}.")
        number = Number(schedulable=False, traceable=False)
        rows = tuple(tuple(number.check(x, where) for x in row) for row in np.atleast_2d(table))
        return rows if table.ndim == 2 else rows[0]


Coefficients = Annotated[Any, CoefficientsKind()]


class OperandType(DTypeName):
    def check(self, value: object, where: str) -> str:
        return str(OneOf("bfloat16").check(super().check(value, where), where))


Operands = Annotated[Any, OperandType()]


def steps_of(ns_coeffs: Any, ns_steps: int) -> tuple[Quintic, ...]:
    table: Any = _PRESETS.get(ns_coeffs, ns_coeffs)
    if ns_coeffs != "polar_express":
        return tuple(table[-ns_steps:] if isinstance(table[0], tuple) else (table,) * ns_steps)
    if ns_steps > len(table):
        raise ValueError(f"'polar_express' has {len(table)} steps, but `ns_steps` is {ns_steps}.")
    # Each row is the best for what those above it leave, so they count from the top. The first
    # step also divides the matrix by the margin.
    (a, b, c), *later = table[:ns_steps]
    return (a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5), *later
