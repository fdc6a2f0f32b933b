"""The reader of the `state_dict` of a PyTorch optimizer. PyTorch is never imported."""

import collections
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.transform import Transform
from gradtx._checkpoint.units import around
from gradtx._convert.draft import Draft
from gradtx._spec.arguments import Function, PyTree, check_argument, wrong_type
from gradtx._spec.errors import Misuse, blaming, nearest, quoted
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import is_array

# A `state_dict` does not name its optimizer. The first setting in this table that it has does.
_OPTIMIZERS = {
    "momentum_decay": "NAdam",
    "amsgrad": "Adam",
    "ns_steps": "Muon",
    "dampening": "SGD",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "rho": "Adadelta",
    "beta2_decay": "Adafactor",
    "etas": "Rprop",
    "lambd": "ASGD",
    "history_size": "LBFGS",
    "decoupled_weight_decay": "RAdam",
}
# Adamax and SparseAdam have no setting of their own, nor have other packages' versions of Adam,
# such as Apex's. The first key in this table that their state has tells them apart.
_BY_STATE = {
    "exp_inf": "Adamax",
    "max_exp_avg_sq": "AMSGrad",
    "exp_avg_sq": "Adam",
    "sum": "Adagrad",
}
# For each optimizer, where each key of its state goes: our stage and its field.
_FIELDS = {
    "Adadelta": {"square_avg": "adadelta/e_g", "acc_delta": "adadelta/e_x"},
    "Adafactor": {"variance": "adafactor/v", "row_var": "adafactor/", "col_var": "adafactor/"},
    "Adagrad": {"sum": "adagrad/sum_of_squares"},
    "Adam": {"exp_avg": "adam/mu", "exp_avg_sq": "adam/nu"},
    "Adamax": {"exp_avg": "adamax/mu", "exp_inf": "adamax/nu"},
    "AMSGrad": {
        "exp_avg": "amsgrad/mu",
        "exp_avg_sq": "amsgrad/nu",
        "max_exp_avg_sq": "amsgrad/nu_max",
    },
    "Muon": {"momentum_buffer": "muon/mu"},
    "NAdam": {"exp_avg": "adam/mu", "exp_avg_sq": "adam/nu"},
    "RAdam": {"exp_avg": "radam/mu", "exp_avg_sq": "radam/nu"},
    "RMSprop": {
        "square_avg": "rmsprop/nu",
        "grad_avg": "rmsprop/mu",
        "momentum_buffer": "trace/trace",
    },
    "SGD": {"momentum_buffer": "trace/trace"},
}
_SCALARS = ("step", "mu_product")  # PyTorch repeats them for each parameter.
_UNCOUNTED = ("muon", "trace")  # PyTorch keeps no count for these.
# For each of our stages, the setting of a group by which its slots decay, and our fields for it.
_DECAYS = {
    **dict.fromkeys(("adam", "adamax", "amsgrad", "radam"), ("betas", "b1", "b2")),
    "adadelta": ("rho", "rho"),
    "muon": ("momentum", "beta"),
    "rmsprop": ("alpha", "decay"),
    "trace": ("momentum", "decay"),
}


class _Parameter(NamedTuple):
    """What a `state_dict` has on one parameter."""

    name: Any
    optimizer: str
    state: Mapping[str, Any]
    group: Mapping[str, Any]


def from_torch(
    tx: Transform,
    state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
    *,
    names: Sequence[str | None] | Mapping[Any, str | None] | Callable[[Any], Any] | None = None,
    transpose: Any = None,
    convert: Callable[[str, np.ndarray], Any] | None = None,
    step: int | None = None,
) -> PyTree:
    """The state in which `tx` carries on from a PyTorch optimizer's `state_dict()`.

    Hyperparameters are not carried over: build `tx` with the same ones, and PyTorch's conventions.
    Other decay rates for the moments are an error.
    `like` and `partial` are as in `import_state`.

    Args:
        state_dict: Of tensors or arrays. Or a list of them, such as Muon's and AdamW's.
        names: Each parameter's path in `params`, or `None` to leave it out: a list in the
            optimizer's order, or a dict or function from PyTorch's names. By default, and for the
            names that a dict lacks, dots become slashes. An optimizer has names if it was built
            from `named_parameters()`, and numbers otherwise.
        transpose: A selector or mask of the leaves that PyTorch keeps as `(out, in, *window)` and
            `params` as `(*window, in, out)`. It is needed where a `kernel` fits either way, and
            may then be `False`.
        convert: Takes a path and one of its arrays, after `transpose`, and rearranges it further.
        step: The number of steps taken. Needed for a schedule with SGD or Muon, which keep none.
    """
    transpose = check_argument(Mask | None, transpose, "from_torch: `transpose`")
    convert = check_argument(Function | None, convert, "from_torch: `convert`")
    with blaming("from_torch"):
        draft = Draft("from_torch", tx, params, like, partial, step)
        tree, found = draft.table.params, _parameters(state_dict, draft)
        flips = evaluate(False if transpose is None else transpose, tree)
        parameters: dict[str, list[_Parameter]] = {stage: [] for stage in draft.table.stages}
        for parameter, at in zip(found, _positions(found, names, draft), strict=True):
            if at is None:
                continue
            if transpose is None and convert is None and parameter.state:
                _check_orientation(tree.paths[at], tree.values[at].shape)

            def arrange(x: np.ndarray, at: int = at) -> np.ndarray:
                x = x.transpose(*range(2, x.ndim), 1, 0) if flips[at] and x.ndim > 1 else x
                return convert(tree.paths[at], x) if convert else x

            for stage in _put(draft, parameter, at, flips[at], arrange):
                parameters[stage].append(parameter)
        steps = max((int(x.state["step"]) for x in found if "step" in x.state), default=None)
        for stage, own in parameters.items():
            _put_count(draft, stage, own, steps, any(x.state for x in found))
        return draft.finish()


def _put_count(
    draft: Draft, stage: str, own: list[_Parameter], steps: int | None, is_running: bool
) -> None:
    """The stage's count is that of its oldest parameter. `steps` is that of the oldest of all."""
    node, has_started = draft.table.stages[stage].node, any(x.state for x in own)
    count = max((int(x.state["step"]) for x in own if "step" in x.state), default=steps)
    if own and node.stage.depends_on_count:
        if not has_started:
            count = 0
        elif count is None and draft.step is None and node.stage.name not in _UNCOUNTED:
            raise Misuse(
                f"{node.title} corrects its moments by the number of steps, but the state does not "
                "say how many have been taken. Pass `step=`."
            )
    # With a momentum buffer, the first step, which is not dampened, is over.
    draft.put_count(stage, count, otherwise=int(has_started if own else is_running))


def _check_orientation(path: str, shape: tuple[int, ...]) -> None:
    """PyTorch's `weight` is Flax's `kernel` transposed, which a square one does not show."""
    is_symmetric = len(shape) > 1 and (*shape[2:], shape[1], shape[0]) == shape
    if is_symmetric and path.rpartition("/")[2] == "kernel":
        raise Misuse(
            f"{path!r} has shape {shape}, so PyTorch's arrays fit whether or not they are "
            "transposed. Pass `transpose=gradtx.select('*kernel')`, or `transpose=False`."
        )


def _parameters(state_dict: Any, draft: Draft) -> list[_Parameter]:
    found = []
    for part in state_dict if type(state_dict) in (list, tuple) else [state_dict]:
        if not (isinstance(part, Mapping) and {"state", "param_groups"} <= set(part)):
            has = f"the keys {quoted(part)}" if isinstance(part, Mapping) else type(part).__name__
            raise Misuse(
                "expected an optimizer's `state_dict()`, with the keys 'state' and 'param_groups', "
                f"but found {has}."
            )
        states = {
            str(i): {key: x for key, x in state.items() if x is not None}
            for i, state in part["state"].items()
        }
        keys = {key for state in states.values() for key in state}
        for group in part["param_groups"]:
            optimizer = _optimizer(group, keys, draft)
            if optimizer not in _FIELDS:
                raise Misuse(
                    f"gradtx has no counterpart of PyTorch's {optimizer}. It converts "
                    f"{', '.join(sorted(_FIELDS))}, SparseAdam and AdamW."
                )
            if group.get("maximize"):
                raise Misuse(
                    "PyTorch's optimizer has `maximize=True`, so its moments are those of the "
                    "negated objective. Minimize that, and set `maximize` to False in the dict."
                )
            ids = group["params"]
            for i, name in zip(ids, group.get("param_names", ids), strict=True):
                state = states.get(str(i), {})
                if state and "step" in group:  # Apex counts by group.
                    state = {"step": group["step"]} | state
                found.append(_Parameter(name, optimizer, state, group))
    return found


def _optimizer(group: Mapping[str, Any], keys: set[str], draft: Draft) -> str:
    """The optimizer that has these settings, and these keys in its state."""
    if group.get("amsgrad"):
        return "AMSGrad"
    if named := [x for key, x in _OPTIMIZERS.items() if key in group]:
        return named[0]
    found = [x for key, x in _BY_STATE.items() if key in keys]
    kinds = {record.kind for record in draft.chain}
    if not keys and "betas" in group:  # It has taken no step, so nothing can be misread.
        found = ["Adamax" if "adamax" in kinds else "Adam"]
    if found == ["Adam"] and "radam" in kinds and "adam" not in kinds and "foreach" in group:
        return "RAdam"  # Before it had `decoupled_weight_decay`.
    return found[0] if found else f"optimizer whose state has {quoted(sorted(keys)) or 'nothing'}"


def _positions(found: list[_Parameter], names: Any, draft: Draft) -> list[int | None]:
    """Where each of PyTorch's parameters is in the tree."""
    if isinstance(names, list | tuple):
        if len(names) != len(found):
            raise Misuse(f"`names` has {len(names)} paths for PyTorch's {len(found)} parameters.")
        paths = list(names)
    elif callable(names):
        paths = [names(x.name) for x in found]
    elif names is None or isinstance(names, Mapping):
        paths = [(names or {}).get(x.name, str(x.name).replace(".", "/")) for x in found]
    else:
        raise wrong_type("from_torch: `names`", "a list, a dict or a function", names)
    tree = draft.table.params
    known = {path: i for i, path in enumerate(tree.paths) if is_array(tree.values[i])}
    strays = [
        (x.name, p) for x, p in zip(found, paths, strict=True) if p is not None and p not in known
    ]
    if strays:
        raise Misuse(
            f"PyTorch's parameters {quoted(name for name, _ in strays)} have no place in "
            f"`params`. The nearest paths to {strays[0][1]!r} are "
            f"{nearest(str(strays[0][1]), known)}. Give their paths in `names`."
        )
    if repeated := [p for p, n in collections.Counter(paths).items() if n > 1 and p is not None]:
        raise Misuse(f"`names` gives several of PyTorch's parameters the path {quoted(repeated)}.")
    if isinstance(names, list | tuple):
        _check_order(found, paths, known)
    return [None if path is None else known[path] for path in paths]


def _check_order(found: list[_Parameter], paths: list[str | None], known: Container[str]) -> None:
    """A list is taken on trust only where PyTorch's own names cannot contradict it."""
    for parameter, path in zip(found, paths, strict=True):
        if path is None or not isinstance(parameter.name, str):
            continue
        own = parameter.name.replace(".", "/")
        if path != own and (own in known or own.rpartition("/")[0] != path.rpartition("/")[0]):
            raise Misuse(
                f"the list `names` gives PyTorch's {parameter.name!r} the path {path!r}. If that "
                "is meant, pass a dict from PyTorch's names to the paths."
            )


def _put(
    draft: Draft, parameter: _Parameter, at: int, flipped: bool, arrange: Callable[[Any], Any]
) -> set[str]:
    """Sets one parameter's entries, and returns the stages that they belong to."""
    fields, path = _FIELDS[parameter.optimizer], draft.table.paths[at]
    state, stages = parameter.state, set()
    if unknown := [key for key in state if key not in (*fields, *_SCALARS)]:
        raise Misuse(f"the state has {quoted(unknown)}, unlike PyTorch's {parameter.optimizer}.")
    for key, place in fields.items():
        kind, slot = place.split("/")
        is_factor = not slot
        if state and key not in state:
            continue
        if is_factor:
            slot = _factor(key, flipped, draft.table.params.values[at].shape)
        own = (record.name for record in draft.chain if record.kind == kind)
        stage = next((x for x in own if f"{x}/{slot}/{path}" in draft.members), None)
        name = f"{stage or kind}/{slot}/{path}"
        if state:
            draft.put(
                name, _array(state[key]).ravel() if is_factor else arrange(_array(state[key]))
            )
        elif stage:  # It has not had a gradient yet.
            draft.put_fresh(name)
        if stage:
            stages.add(stage)
    for stage in sorted(stages):
        _check_convention(draft, stage, parameter)
        if "step" in state or not state:  # A leaf that is younger than its stage must show it.
            draft.put(f"{stage}/{COUNT}/{path}", np.int32(int(state.get("step", 0))))
        if parameter.optimizer == "NAdam":
            name, product = f"{stage}/momentum_product", float(state.get("mu_product", 1))
            draft.put(f"{stage}/leaf_momentum_product/{path}", product)
            draft.put(name, min(product, float(draft.arrays.get(name, 1))))
    return stages


def _factor(key: str, flipped: bool, shape: tuple[int, ...]) -> str:
    """Which of Adafactor's slots this is. Our `v_row` is the mean over the longer axis."""
    if len(shape) > 2:
        raise Misuse(f"PyTorch's Adafactor factors the shape {shape} in another way than gradtx's.")
    averaged, longer = int((key == "row_var") != flipped), int(shape[1:] >= shape[:1])
    return "v_row" if averaged == longer else "v_col"


def _check_convention(draft: Draft, stage: str, parameter: _Parameter) -> None:
    """Refuses a stage whose slots have PyTorch's shapes, but another meaning."""
    node, record = draft.table.stages[stage].node, draft.records[stage]
    own, optimizer, keyword = node.stage.fields(), parameter.optimizer, None
    setting, *fields = _DECAYS.get(record.kind, ("",))
    for field, theirs in zip(fields, np.ravel(parameter.group.get(setting, ())), strict=False):
        if isinstance(own[field], float) and not np.isclose(own[field], theirs, rtol=1e-7, atol=0):
            keyword = f"{field}={theirs}"
    if record.kind == "amsgrad" and not own["max_raw"]:
        keyword = "max_raw=True"
    elif optimizer == "NAdam" and own["momentum_decay"] is None:
        keyword = "momentum_decay=0.004"
    elif optimizer == "Muon" and own["bias_correction"]:
        keyword = "bias_correction=False"
    elif record.kind == "trace":
        before = [x for x in around(draft.chain, record)[0] if x.leaves & record.leaves]
        keyword = "lr_in_momentum=False" if any(x.negates for x in before) else keyword
    if keyword:
        raise Misuse(
            f"{node.title} needs `{keyword}` to follow PyTorch's {optimizer}. To change that, pass "
            "the result to `migrate_state`."
        )


def _array(x: Any) -> np.ndarray:
    if not hasattr(x, "detach"):
        return np.asarray(x)
    x = x.detach().cpu()
    return np.asarray(x.float() if "bfloat16" in str(x.dtype) else x)
