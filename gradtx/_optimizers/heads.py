"""Telling an output head from the hidden layers, where its name does not."""

import collections
from collections.abc import Collection, Mapping

from gradtx._optimizers.layers import Keys, Model, is_lora, layer_of, name_of
from gradtx._optimizers.matrices import MatrixAxes
from gradtx._storage.formats import Shape

Sizes = dict[Keys, tuple[int, ...]]
"""For each weight, the numbers of its inputs and outputs."""


def find_heads(
    model: Model, found: Mapping[Keys, MatrixAxes | None], given: Collection[Keys]
) -> tuple[list[Keys], list[Keys]]:
    """The matrices in `found` that belong to a head, and those that may. `given` ones are final."""
    sizes: Sizes = {
        keys: axes.replace(blocks=1).pieces(model.shapes[keys], "/".join(map(str, keys)))[0][-2:]
        for keys, axes in found.items()
        if axes and _fits(axes, model.shapes.get(keys, ())) and not is_lora(keys)
    }
    dense = [keys for keys in sizes if len(model.shapes[keys]) == 2 and keys not in given]
    outermost = [keys for keys in dense if len(keys) <= model.top + 2]
    left_out = [keys for keys, axes in found.items() if not axes and _is_flat(model, keys)]
    if len(sizes) == 1 and not left_out:
        return [], []  # The tree is one layer, not a model.

    head = None if any(map(model.is_head, left_out)) else _like_a_table(model, dense, sizes)
    uncertain = [keys for keys in _dead_ends(model, dense, sizes, left_out) if keys != head]
    looked_at = [keys for keys in given if _is_flat(model, keys) and not model.is_table(keys)]
    has_head = head or any(model.is_head(keys) or keys in looked_at for keys in left_out)
    if not has_head and not any(len(keys) <= model.top + 2 for keys in looked_at):
        uncertain = list(dict.fromkeys(uncertain + outermost))
    heads = [x for x in found if head and layer_of(x) == layer_of(head) and x not in given]
    return heads, uncertain


def _fits(axes: MatrixAxes, shape: Shape) -> bool:
    """An override need not fit a leaf that a mask keeps from the optimizer."""
    return all(-len(shape) <= x < len(shape) for x in axes.reduction_axis + axes.output_axis)


def _is_flat(model: Model, keys: Keys) -> bool:
    return len(model.shapes.get(keys, ())) == 2


def _like_a_table(model: Model, dense: list[Keys], sizes: Sizes) -> Keys | None:
    """The one outer layer that has a table's width as its inputs, and its rows as its outputs."""
    tables = {k: x for k, x in model.shapes.items() if len(x) == 2 and model.is_table(k)}
    depth = max([model.top + 2, *map(len, tables)])

    def feeds_a_sibling(keys: Keys) -> bool:
        return any(
            x != keys and x[:-2] == keys[:-2] and sizes[x][0] == sizes[keys][1] for x in sizes
        )

    alike = [
        keys
        for keys in dense
        if len(keys) <= depth and sizes[keys][::-1] in tables.values() and not feeds_a_sibling(keys)
    ]
    return alike[0] if len(alike) == 1 else None


def _dead_ends(model: Model, dense: list[Keys], sizes: Sizes, left_out: list[Keys]) -> list[Keys]:
    """The layers that occur once, and whose outputs no other layer has the size to read."""
    copies = collections.Counter((name_of(layer_of(keys)), x) for keys, x in sizes.items())
    # Either axis of a head or a table may be the model's width.
    widths = {n for keys in left_out for n in model.shapes[keys] if not model.is_table(keys)}
    widths |= {model.shapes[keys][-1] for keys in left_out}

    def is_read(keys: Keys) -> bool:
        inputs = widths | {x[0] for other, x in sizes.items() if other != keys}
        # A gated layer's outputs are cut in two, and those of a joint QKV layer in three.
        return any(sizes[keys][1] == parts * n for n in inputs for parts in (1, 2, 3))

    once = [keys for keys in dense if copies[name_of(layer_of(keys)), sizes[keys]] == 1]
    return [keys for keys in once if not (model.feeds_attention(keys) or is_read(keys))]
