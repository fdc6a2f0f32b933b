"""Rebuilding an optimizer from its `repr`, which is all that the first release's files record."""

import ast
import operator
import warnings
from typing import Any

from gradtx._chain.transform import Transform
from gradtx._spec.values import CONSTRUCTORS
from gradtx._wrappers.injection import inject_hyperparams

_LONGEST = 20_000
_OPERATORS = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Add: operator.add,
    ast.Mult: operator.mul,
}


def rebuilt(text: str) -> Transform | None:
    """The optimizer, if `text` has only literals and gradtx's constructors. Nothing else is run."""
    if len(text) > _LONGEST:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tx = _value(ast.parse(text.replace("<lambda>", "function"), mode="eval").body)
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None
    return tx if isinstance(tx, Transform) else None


def _value(node: ast.expr, keyword: str | None = None) -> Any:
    match node:
        case ast.Call(func=function, args=args, keywords=keywords):
            named = {str(x.arg): _value(x.value, x.arg) for x in keywords}
            return _value(function)(*map(_value, args), **named)
        case ast.Name() if keyword in ("learning_rate", "step_size_fn"):
            return _some_schedule
        case ast.Name(id="inject_hyperparams"):
            return inject_hyperparams
        case ast.Name(id=name):
            return float("inf") if name == "inf" else CONSTRUCTORS[name]
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {_value(k): _value(x) for k, x in zip(keys, values, strict=True) if k}
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return ~_value(operand)
        case ast.BinOp(left=ast.Call() | ast.BinOp() | ast.UnaryOp(op=ast.Invert())):
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    return ast.literal_eval(node)


def _some_schedule(count: Any) -> float:
    """Stands for a plain function, of which a `repr` has only the name."""
    return 1.0
