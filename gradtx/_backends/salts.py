"""Lets leaves of one shape share their kernels, though each rounds with a salt of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends import hints
from gradtx._backends.jobs import Arguments, Job, LeafFunction, Result


def with_salts_at_run_time(jobs: list[Job]) -> list[Job]:
    """The same jobs, with salts that XLA takes for unknown. A constant is part of its kernel."""
    rounding = [job.arguments for job in jobs if _may_round(job.arguments)]
    salts = {id(x): x for own in rounding for x in jax.tree.leaves(own.inputs) if _is_salt(x)}
    if len(rounding) < 2 or not salts or (count := rounding[0].any_count()) is None:
        return jobs
    unknown = hints.at_run_time(list(salts.values()), hints.always(count))
    hidden = dict(zip(salts, unknown, strict=True))
    return [_with_hidden(job, hidden) for job in jobs]


def _may_round(arguments: Arguments) -> bool:
    return any(x.dtype.itemsize < 4 for x in jax.tree.leaves((arguments.param, arguments.stored)))


def _is_salt(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.uint32


def _is_computed_scalar(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and x.shape == () and x.dtype == jnp.float32


def _with_hidden(job: Job, hidden: dict[int, jax.Array]) -> Job:
    inputs, structure = jax.tree.flatten(job.arguments.inputs)
    salts = [i for i, x in enumerate(inputs) if id(x) in hidden and x.shape == ()]
    scalars = tuple(i for i, x in enumerate(inputs) if _is_computed_scalar(x))
    function = _WithOwnScalars(job.function, salts[0], scalars) if salts else job.function
    inputs = jax.tree.unflatten(structure, [hidden.get(id(x), x) for x in inputs])
    return job._replace(function=function, arguments=job.arguments._replace(inputs=inputs))


class _WithOwnScalars(NamedTuple):
    """A leaf's function, in which scalars such as the learning rate seem to depend on the salt.

    Leaves of one shape would otherwise share each scalar's broadcast. The first of them then takes
    its operands in another order than the rest, and that is a second kernel for every shape.
    """

    function: LeafFunction
    salt: int
    scalars: tuple[int, ...]
    """Like `salt`, these are positions among the inputs."""

    def __call__(self, arguments: Arguments) -> Result:
        inputs, structure = jax.tree.flatten(arguments.inputs)
        always = hints.always(inputs[self.salt])
        for i in self.scalars:
            inputs[i] = jnp.where(always, inputs[i], 0)
        own = arguments._replace(inputs=jax.tree.unflatten(structure, inputs))
        return self.function(own)

    def for_layers(self, size: int) -> "_WithOwnScalars":
        return self._replace(function=self.function.for_layers(size))
