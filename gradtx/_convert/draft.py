"""What the importers share: a checkpoint that is filled from another library's arrays."""

import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint.checkpoint import Checkpoint, by_stage, completed
from gradtx._checkpoint.entries import plain
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.records import describe
from gradtx._checkpoint.restore import Options, restore
from gradtx._checkpoint.table import StateTable
from gradtx._spec.arguments import CountOrZero, Flag, PyTree, check_argument
from gradtx._spec.errors import Misuse


class Draft:
    """The entries of a checkpoint for `tx`, as far as they have been found."""

    def __init__(
        self,
        caller: str,
        tx: Transform,
        params: PyTree,
        like: PyTree,
        partial: bool,
        step: int | None,
    ) -> None:
        self.partial = check_argument(Flag, partial, f"{caller}: `partial`")
        self.step = check_argument(CountOrZero | None, step, f"{caller}: `step`")
        self.table = StateTable(as_transform(tx, caller), params, like)
        self.chain = describe(self.table)
        self.records = {record.name: record for record in self.chain}
        self.members = {
            f"{name}/{field}": member
            for name, stage in self.table.stages.items()
            for field, member in stage.members().items()
        }
        self.arrays: dict[str, np.ndarray] = {}
        self.scheduled = set[str]()
        """The names of the settings that followed a schedule in the other library."""

    def put(self, name: str, value: object) -> None:
        """Sets an entry in the dtype that gradtx keeps it in, which is often wider."""
        value = np.asarray(plain(value))
        dtype = self.members[name][0].form.layout.dtype if name in self.members else value.dtype
        loses_a_part = value.dtype.kind == "c" and dtype.kind != "c" and value.imag.any()
        real = value if dtype.kind == "c" or value.dtype.kind != "c" else value.real
        self.arrays[name] = np.array(value) if loses_a_part else np.array(real, dtype)

    def put_fresh(self, name: str) -> None:
        entry, i = self.members[name]
        first = entry.first_value(i, self.table.params)
        self.put(name, np.broadcast_to(first, entry.form.layout.shape))

    def put_count(self, stage: str, count: int | None, otherwise: int = 0) -> None:
        """Sets the stage's count. An unknown one is an error where a schedule depends on it."""
        node, count = self.table.stages[stage].node, self.step if count is None else count
        if f"{stage}/count" not in self.members or self.table.stages[stage].is_opaque:
            return
        if count is None and node.stage.has_schedule:
            raise Misuse(
                f"{node.title} has a schedule, but the state does not say how many steps have been "
                "taken. Pass `step=`."
            )
        count = otherwise if count is None else count
        self.put(f"{stage}/count", count)
        if f"{stage}/learning_rate" in self.members:
            last = node.stage.at(jnp.int32(max(count - 1, 0)))
            self.put(f"{stage}/learning_rate", np.max(last.fields()["learning_rate"]))

    def finish(self) -> PyTree:
        values = by_stage({k: Saved.of(x[None]) for k, x in self.arrays.items()}, self.table.stages)
        # The other library had this chain, except that its state holds no scaled gradients.
        theirs = [
            record.replace(
                unscales=False,
                settings={
                    field: None if f"{record.name}/{field}" in self.scheduled else x
                    for field, x in record.settings.items()
                },
            )
            for record in describe(self.table, values)
        ]
        saved = Checkpoint(values, completed(theirs, values, self.table))
        return restore(saved, self.table, Options(self.partial))[0]
