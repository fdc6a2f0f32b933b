"""Has the site show each constructor's plain types, as `help` does, in place of their aliases."""

import inspect
import re

import griffe

from gradtx._spec.values import CONSTRUCTORS


class PlainTypes(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        built = CONSTRUCTORS.get(func.name)
        if built is None or func.path != f"{built.__module__}.{built.__name__}":
            return
        for parameter in func.parameters:
            written = inspect.formatannotation(built.__annotations__[parameter.name])
            parameter.annotation = re.sub(r"(\w+\.)+", "", written)  # Without the modules.
