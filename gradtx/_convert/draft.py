"""What the importers share: a checkpoint that is filled from another library's arrays."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.leaf_counts import COUNT
from gradtx._checkpoint.exchange import imported
from gradtx._checkpoint.index import plain
from gradtx._checkpoint.roles import LOSS_SCALES, describe
from gradtx._checkpoint.view import StateView
from gradtx._spec.arguments import CountOrZero, Flag, PyTree, check_argument
from gradtx._spec.errors import Misuse


class Draft:
    """The entries of a checkpoint for `tx`, as far as they have been found."""

    def __init__(
        self, caller: str, tx: Any, params: PyTree, like: PyTree, partial: Any, step: Any
    ) -> None:
        self.partial = check_argument(Flag, partial, f"{caller}: `partial`")
        self.step = check_argument(CountOrZero | None, step, f"{caller}: `step`")
        self.view = StateView.like(as_transform(tx, caller), params, like)
        self.index, self.arrays = self.view.index, dict[str, np.ndarray]()
        self.roles = describe(self.index, self.view.replicas)
        self.sites = {x: (site, i) for site in self.index.sites for i, x in enumerate(site.names)}

    def put(self, name: str, value: Any) -> None:
        """Sets an entry in the dtype that gradtx keeps it in, which is often wider."""
        value = np.asarray(plain(value))
        dtype = self.view.dtype(self.sites[name][0]) if name in self.sites else value.dtype
        loses_a_part = value.dtype.kind == "c" and dtype.kind != "c" and value.imag.any()
        real = value if dtype.kind == "c" or value.dtype.kind != "c" else value.real
        self.arrays[name] = np.array(value) if loses_a_part else np.array(real, dtype)

    def put_fresh(self, name: str) -> None:
        site, i = self.sites[name]
        self.put(name, site.first(i))

    def put_count(self, stage: str, count: int | None, otherwise: int = 0) -> None:
        """Sets the stage's count. An unknown one is an error where a schedule depends on it."""
        node, count = self.index.stages[stage], self.step if count is None else count
        if f"{stage}/count" not in self.sites:
            return
        if count is None and node.stage.has_schedule:
            raise Misuse(
                f"{node.title} has a schedule, but the state does not say how many steps have been "
                "taken. Pass `step=`."
            )
        count = otherwise if count is None else count
        self.put(f"{stage}/count", count)
        if f"{stage}/learning_rate" in self.sites:
            last: Any = node.stage.at(jnp.int32(max(count - 1, 0)))
            self.put(f"{stage}/learning_rate", last.learning_rate)

    def put_leaf_count(self, stage: str, at: int, state: Mapping[str, Any]) -> bool:
        """Gives a leaf its own count from PyTorch's `state`, if both sides have one."""
        path = self.index.paths[at]
        if f"{stage}/{COUNT}/{path}" not in self.sites or (state and "step" not in state):
            return False
        self.put(f"{stage}/{COUNT}/{path}", int(state.get("step", 0)))
        if (product := f"{stage}/leaf_momentum_product/{path}") in self.sites:
            self.put(product, float(state.get("mu_product", 1)))
        return True

    def finish(self) -> PyTree:
        # The other library had this chain, except that its state holds no scaled gradients.
        theirs = [role for role in self.roles if role.kind not in LOSS_SCALES]
        return imported(self.view, self.arrays, theirs, self.partial)
