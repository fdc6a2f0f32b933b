"""Running a leaf's function in an order that lets XLA's CPU back end overwrite its arguments.

That back end has a loop for each result, and copies an argument unless it can tell that all other
readers come before the loop that overwrites it. What is inside a `cond` is scheduled on its own,
in scratch space that the next `cond` uses again. So the work is cut into phases, with a `cond` for
each that needs one. On other platforms they merge again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from gradtx._backends import hints
from gradtx._backends.jobs import FlatFunction, Result, replaced_arrays
from gradtx._backends.listing import Listing
from gradtx._backends.primitives import EACH_LAYER
from gradtx._spec.axes import on_auto_mesh, zeros_of

# Up to this many elements, storing an update for its readers is quicker than computing it for each.
_FITS_CACHE = 2**21


def run(function: FlatFunction, *arrays: Any) -> Result:
    """The function's result, in these phases:

    1. The slots that the new value is computed from.
    2. Reports, such as the parameter's norm, while the old values still exist.
    3. The new value, with any slots that need the old parameter, as its residual does.
    4. Slots in blocks, whose old contents the new value is computed from.
    """
    closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arrays)
    if closed.effects:
        return function(*arrays)
    listing = Listing(closed, inline=lambda call: call.params.get("name") == EACH_LAYER)
    arguments = function.arguments(arrays)
    structure: Any = jax.tree.structure(shapes)
    value, written = structure.unflatten(listing.outputs)
    old = {value: arguments.param} | dict(replaced_arrays(written, arguments.stored))
    in_blocks = [x for new in written for x in new.values() if isinstance(x, tuple)]
    scales = [i for x in in_blocks for i in x[1:]]
    work = _Work(listing, dict(enumerate(arrays)), arguments.any_count(), scales)

    upstream = work.computed_for([value])
    first = [i for i in jax.tree.leaves(written) if i in upstream]
    reports = [i for i in jax.tree.leaves(written) if old[i] is None and i != value]
    rest = [i for i in listing.outputs if i not in first + reports]
    blocks = jax.tree.leaves(in_blocks)
    last = [i for i in rest if i in blocks]
    # Blocks that need the old parameter cannot wait until it has been overwritten.
    if work.reads_any([old[i] for i in rest if i not in last], last, given=first):
        last = []
    rest = [i for i in rest if i not in last]
    if not (blocks or reports or len(rest) > 1):
        work.compute(listing.outputs)
        return work.result(structure)

    # Without a branch, XLA would encode blocks again for the new value, from copies of the old.
    work.compute(first, [old[i] for i in first] if set(first) & set(blocks) else None)
    if arguments.value.size <= _FITS_CACHE:
        for i in work.shared_by(reports, rest):
            work.compute([i], [zeros_of(listing.types[i])])
    for i in reports:
        # On a mesh it ends in a collective, which XLA cannot join with others inside a `cond`.
        work.compute([i], None if on_auto_mesh(arguments.value) else [zeros_of(listing.types[i])])
    is_alone = len(rest + reports + last) == 1
    left = [i for i in rest if i not in work.known]
    work.compute(left, None if is_alone else [old.get(i) for i in left], after=reports)
    work.compute(last, [old[i] for i in last], after=rest)
    return work.result(structure)


class _Work(NamedTuple):
    """A function's instructions, and the arrays of those values that are `known` so far."""

    listing: Listing
    known: dict[int, Any]
    any_count: jax.Array | None
    scales: list[int]
    """The results that have one number for each block."""

    def computed_for(self, wanted: Sequence[int]) -> set[int]:
        return {i for x in self.listing.needed_for(wanted, self.known) for i in x.outputs}

    def reads_any(self, arrays: list[Any], wanted: Sequence[int], given: Sequence[int]) -> bool:
        read = {i for x in self.listing.needed_for(wanted, given) for i in x.inputs}
        return any(self.known.get(i) is x for i in read for x in arrays if x is not None)

    def shared_by(self, reports: Sequence[int], others: Sequence[int]) -> list[int]:
        """What both need, if it has the leaf's shape and takes more than widening and scaling."""
        types, of_others = self.listing.types, self.computed_for(others)
        own = [x for x in self.listing.needed_for(reports) if of_others.isdisjoint(x.outputs)]
        shared = sorted({i for x in own for i in x.inputs} & of_others)
        large = [i for i in shared if types[i].shape == types[0].shape]
        return [i for i in large if len(self.computed_for([i])) > 2]

    def compute(
        self, wanted: Sequence[int], stand_ins: list[Any] | None = None, after: Sequence[int] = ()
    ) -> None:
        """With `stand_ins`, it is in a `cond`, whose other branch returns those and never runs."""

        def evaluate() -> list[Any]:
            return self.listing.evaluate(wanted, self.known)

        def scales_first() -> list[Any]:
            # One kernel then finds all scales. XLA might give each slot's a kernel of its own.
            scales = [i for i in wanted if i in self.scales]
            # If both kernels shared their arithmetic, XLA might store a whole slot between them.
            scalars = hints.opaque({i: x for i, x in self.known.items() if not x.shape})
            found = hints.opaque(self.listing.evaluate(scales, self.known | scalars))
            return self.listing.evaluate(wanted, self.known | dict(zip(scales, found, strict=True)))

        types = [self.listing.types[i] for i in wanted]
        given = [None if x is None else jax.typeof(x) for x in stand_ins or ()]
        if given and given == types and self.any_count is not None:
            always = hints.always(self.any_count)
            always = hints.ready_after([self.known[i] for i in after], always) if after else always
            results = lax.platform_dependent(
                cpu=lambda: lax.cond(always, evaluate, lambda: stand_ins),
                cuda=scales_first,
                default=evaluate,
            )
        else:
            results = evaluate()
        self.known.update(zip(wanted, results, strict=True))

    def result(self, structure: Any) -> Result:
        result: Result = structure.unflatten([self.known[i] for i in self.listing.outputs])
        return result
