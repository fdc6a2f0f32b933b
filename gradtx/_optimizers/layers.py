"""What the names, shapes and classes of a Flax or Equinox model say about each of its weights."""

import collections
import itertools
import re
from typing import Any

from gradtx._optimizers.matrices import MatrixAxes, matrix
from gradtx._spec.trees import Tree, dtype_of
from gradtx._storage.formats import Shape

Keys = tuple[Any, ...]

# Names are compared whole, in snake case and without a number at the end.
_VECTORS = {"bias", "scale"}
_TABLES = {"embedding", "embed", "pos_embedding", "patch_embed"}
_HEADS = {"head", "lm_head", "logits", "logits_dense", "classifier", "readout", "unembed"}
_LORA = {"lora_a", "lora_b"}
_CONVOLUTIONS = {"conv", "conv_transpose"}
_EXPERTS = {"experts", "expert", "moe"}
_QUERIES = {"query", "query_proj", "q", "q_proj", "wq"}
_KEYS = {"key", "key_proj", "k", "k_proj", "wk"}
_VALUES = {"value", "value_proj", "v", "v_proj", "wv"}
_OUT_OF_HEADS = {"out", "out_proj", "output", "output_proj", "o", "o_proj", "wo"}
_INTO_HEADS = _QUERIES | _KEYS | _VALUES
_EQUINOX_NORMS = {"LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm"}


class Model:
    """The shapes of a tree's weights by their keys, and what they tell of each other."""

    def __init__(self, tree: Tree) -> None:
        self._source = tree.source
        self.shapes: dict[Keys, Shape] = {
            keys: x.shape
            for keys, x in zip(tree.keys, tree.values, strict=True)
            if dtype_of(x) is not None and hasattr(x, "shape")
        }
        levels = zip(*(layer_of(keys)[:-1] for keys in self.shapes), strict=False)
        self.top = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        """How many keys all weights share, such as Linen's "params"."""
        self._kernels: dict[Keys, dict[str, Shape]] = collections.defaultdict(dict)
        """For each module, the kernels of the layers in it."""
        self._stacks: dict[Keys, set[Shape]] = collections.defaultdict(set)
        """For each module, the first axes that the norms anywhere in it are stacked along."""
        for keys, shape in self.shapes.items():
            if name_of(keys) == "kernel":
                self._kernels[keys[:-2]][name_of(keys[:-1])] = shape
            elif name_of(keys) == "scale" and shape:
                for depth in range(len(keys)):
                    self._stacks[keys[:depth]].add(shape[:-1])

    def readings(self, keys: Keys) -> list[MatrixAxes | None]:
        """All that a weight with two or more axes could be. `None` is "no hidden matrix"."""
        name, (kind, layer) = name_of(keys), self._equinox_layer(keys)
        if name in _VECTORS or kind in _EQUINOX_NORMS or self.is_table(keys) or self.is_head(keys):
            return [None]
        if name == "kernel":
            return list(self._flax_readings(keys))
        if name in _LORA:
            return [matrix()]
        if name == "weight" and kind == "Linear":
            return [matrix(-1, -2)]
        if name == "weight" and kind.startswith("Conv"):
            inputs = layer.num_spatial_dims + 1
            return [matrix(tuple(range(-inputs, 0)), -inputs - 1)]
        return []

    def is_table(self, keys: Keys) -> bool:
        names = {name_of(keys), name_of(layer_of(keys))}
        return self._equinox_layer(keys)[0] == "Embedding" or bool(names & _TABLES)

    def is_head(self, keys: Keys) -> bool:
        """By its layer's name, or that of a small outermost module, as in head/layers/0/weight."""
        if name_of(layer_of(keys)) in _HEADS:
            return True
        outermost = keys[: self.top + 1]
        is_named = len(keys) <= self.top + 4 and name_of(outermost) in _HEADS
        return is_named and not self._has_attention(outermost)

    def feeds_attention(self, keys: Keys) -> bool:
        """Whether it is the query, key or value layer of a module that has a query."""
        return name_of(keys[:-1]) in _INTO_HEADS | {"qkv"} and self._has_attention(keys[:-2])

    def _is_expert(self, keys: Keys) -> bool:
        """By the name of the nearest such module, unless that is a whole block, with attention."""
        named = [keys[:n] for n in range(len(keys)) if name_of(keys[:n]) in _EXPERTS]
        return bool(named) and not self._has_attention(named[-1])

    def _has_attention(self, module: Keys) -> bool:
        inside = (keys for keys in self.shapes if keys[: len(module)] == module)
        return any(name_of(layer_of(keys)) in _QUERIES | {"qkv"} for keys in inside)

    def _equinox_layer(self, keys: Keys) -> tuple[str, Any]:
        """The name of the Equinox class that holds a weight, if one does, and that layer."""
        node = self._source
        for key in keys[:-1]:
            if isinstance(node, dict | list | tuple) and not hasattr(node, "_fields"):
                node = node.get(key) if isinstance(node, dict) else node[key]
            else:
                node = getattr(node, str(key), None)
        own = [x.__name__ for x in type(node).__mro__ if x.__module__.startswith("equinox.nn")]
        return own[0] if own else "", node

    def _flax_readings(self, keys: Keys) -> list[MatrixAxes]:
        """A kernel's axes are a stack's, then inputs, then outputs. Each clue rules some out."""
        shape, bias = self.shapes[keys], self.shapes.get((*keys[:-1], "bias"))
        n = len(shape)
        # A reading is a pair: where the inputs start, and where the outputs do.
        cuts = {(i, j) for j in range(1, n) for i in range(j)}
        if bias is not None:
            cuts = {(i, j) for i, j in cuts if shape[:i] + shape[j:] == bias}
        if len(cuts) > 1:
            cuts &= self._as_attention(keys) or cuts
        if len(cuts) > 1 and name_of(keys[:-1]) in _CONVOLUTIONS:
            cuts = {(i, j) for i, j in cuts if j == n - 1}
        if len(cuts) > 1 and (self._is_expert(keys) or self._has_lora(keys)):
            cuts &= {(n - 2, n - 1)}
        if len(cuts) > 1 and (stacked := self._stacked(keys)) is not None:
            cuts = {(i, j) for i, j in cuts if i == stacked}
        return [matrix(tuple(range(i - n, j - n)), tuple(range(j - n, 0))) for i, j in cuts]

    def _has_lora(self, keys: Keys) -> bool:
        return (*keys[:-1], "lora", "lora_a") in self.shapes

    def _as_attention(self, keys: Keys) -> set[tuple[int, int]]:
        """The readings in which the query's outputs are the output layer's inputs."""
        layers, owner = self._kernels[keys[:-2]], name_of(keys[:-1])
        query, out = (
            next((shape for name, shape in layers.items() if name in names), ())
            for names in (_QUERIES, _OUT_OF_HEADS)
        )
        n, cuts = len(self.shapes[keys]), set()
        for head_axes in (1, 2) if len(query) == len(out) == n else ():
            i = n - head_axes - 1
            if i >= 0 and query[:i] + query[i + 1 :] == out[:-1]:
                if owner in _INTO_HEADS:
                    cuts.add((i, i + 1))
                elif owner in _OUT_OF_HEADS:
                    cuts.add((i, n - 1))
        return cuts

    def _stacked(self, keys: Keys) -> int | None:
        """How many axes the nearest norms are stacked along, if they agree and the weight fits."""
        nearest = next(filter(None, (self._stacks[keys[:n]] for n in range(len(keys))[::-1])), ())
        fitting = [stack for stack in nearest if self.shapes[keys][: len(stack)] == stack]
        return len(fitting[0]) if len(fitting) == 1 else None


def name_of(keys: Keys) -> str:
    """The last key that is more than a number, in snake case and without its numbering."""
    for key in reversed(keys):
        if name := re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower().rstrip("_0123456789"):
            return name
    return ""


def layer_of(keys: Keys) -> Keys:
    """The keys of a weight's layer. The factors of `nnx.LoRALinear` lie one level further down."""
    return keys[:-2] if is_lora(keys) and keys[-2:-1] == ("lora",) else keys[:-1]


def is_lora(keys: Keys) -> bool:
    return name_of(keys) in _LORA
