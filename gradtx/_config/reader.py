"""Building an optimizer from plain data, which may have been typed by hand."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gradtx._chain.chain import chain
from gradtx._chain.transform import Transform
from gradtx._config import hints, limits
from gradtx._config.hints import folded
from gradtx._config.limits import is_list
from gradtx._config.writer import as_data, key_of
from gradtx._schedules.constructors import warmup_cosine_decay_schedule
from gradtx._schedules.schedule import Curve, Each, Keywords, ScalesByStep
from gradtx._spec.arguments import Boolean, Kind, Names, Number, OneOf, kind_of
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.selectors import MaskKind
from gradtx._spec.values import CONSTRUCTORS, Value, declared
from gradtx._transforms.by_path import FactorsKind
from gradtx._wrappers.injection import inject_hyperparams

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NONE = ("none", "null")
_STAGES = ("stages", "inner", "opt", "base_optimizer", "transforms")  # They hold transforms.
_TAGS = {"none": None, "float": "value", "tuple": "items", "dict": "items", "array": "items"}
_MAKERS: dict[str, Any] = {"float": float, "tuple": tuple, "dict": dict, "array": np.array}


def from_config(config: Any) -> Any:
    """The transform, schedule or selector that `config` describes. It is `to_config`'s inverse.

    Names and keys may be in any case, and numbers may be strings. Where a transform is expected, a
    list is a chain, and a bare name is a call without arguments. A config cannot import or run
    code. It may be nested 100 deep, and hold 100,000 values and 200 stages in a chain, of which
    195 may be wrappers. `ns_steps` may be 10,000 at most, and a count must fit an integer. A
    clip's limit of 0 is refused, unless `to_config` wrote it. For no limit, write `inf`.

    Examples:
        >>> gradtx.from_config(["skip_nonfinite", {"name": "AdamW", "learning_rate": "1e-3"}])
        chain(skip_nonfinite(), adamw(learning_rate=0.001))
    """
    with blaming("from_config"):
        limits.check_size(config)
        built = _stage(config, "config")
        if not isinstance(built, Value):
            raise Misuse(f"config describes {built!r}, not a transform, schedule or selector.")
        if isinstance(built, Transform):
            limits.check_wrappers(built)
            limits.check_clips(config, as_data(built))
        return built


def _stage(x: Any, where: str) -> Any:
    if is_list(x):
        stages = [_stage(item, f"{where}[{i}]") for i, item in enumerate(x)]
        with _at(where):
            limits.check_stages(stages)
            return chain(*stages)
    if isinstance(x, str):
        return _build(x, {}, where)
    if _name_key(x) is None:
        found = f"has only the keys {quoted(x)}" if x and isinstance(x, Mapping) else f"is {x!r}"
        raise Misuse(
            f"{where} must be a dict with a `name`, or a list of them, but {found}."
            + hints.for_missing_name(x)
        )
    return _value(x, None, where)


def _value(x: Any, kind: Kind | None, where: str) -> Any:
    if (key := _name_key(x)) is not None:
        built = _build(x[key], {k: item for k, item in x.items() if k != key}, where)
        if isinstance(kind, Number) and isinstance(built, Value) and not isinstance(built, Curve):
            raise Misuse(f"{where} must be a schedule or a number, but is {built!r}.")
        return built
    if isinstance(x, str):
        return _word(x, kind)
    if is_list(x):
        kind = kind.kind if isinstance(kind, Each) else kind
        return [_value(item, kind, f"{where}[{i}]") for i, item in enumerate(x)]
    if not isinstance(x, Mapping):
        return x
    if isinstance(kind, Keywords):
        return _arguments(warmup_cosine_decay_schedule, x, where)[1]
    if isinstance(kind, Number):
        raise Misuse(
            f"{where} must be a number, or a schedule with a `name`, but is {dict(x)}."
            + hints.for_missing_name(x)
        )
    if not isinstance(kind, ScalesByStep):
        return {key: _value(item, kind, f"{where}.{key}") for key, item in x.items()}
    scales = {_value(k, kind, where): _value(item, kind, f"{where}.{k}") for k, item in x.items()}
    if len(scales) < len(x):
        raise Misuse(f"{where} has one step twice, among {quoted(x)}.")
    return scales


def _word(text: str, kind: Kind | None) -> Any:
    """What a string stands for. One that makes no sense is left for the constructor to refuse."""
    word = text.strip().lower()
    if kind is None:
        return text
    if isinstance(kind, OneOf):
        matches = (option for option in kind.options if folded(option) == folded(word))
        return next(matches, None if word in _NONE else text)
    if word in _NONE:
        return None
    if isinstance(kind, Boolean | MaskKind):
        return _WORDS.get(word, text)
    for number in int, float:
        with contextlib.suppress(ValueError):
            return number(word.replace(".inf", "inf").replace("\N{MINUS SIGN}", "-"))
    return text if isinstance(kind, Number | FactorsKind | Names) else word


def _build(name: str, given: Mapping[Any, Any], where: str) -> Any:
    name = _known_name(name, [*CONSTRUCTORS, "inject_hyperparams", *_TAGS], where)
    if name in _TAGS:
        return _tagged(name, given, where)
    if name == "inject_hyperparams":
        return _injected(given, where)
    args, kwargs = _arguments(CONSTRUCTORS[name], given, where)
    with _at(where):
        limits.check_stages(args)
        return CONSTRUCTORS[name](*args, **kwargs)


def _arguments(
    build: Callable[..., Any], given: Mapping[Any, Any], where: str
) -> tuple[list[Any], dict[str, Any]]:
    parameters = {key_of(p): p for p in inspect.signature(build).parameters.values()}
    args, kwargs = [], {}
    for key, x in _matched(given, parameters, f"{where}: {build.__name__}").items():
        parameter, at = parameters[key], f"{where}.{key}"
        if parameter.kind is parameter.VAR_POSITIONAL:
            items = enumerate(x if is_list(x) else [x])
            read = _pair if build.__name__ == "named_chain" else _stage if key in _STAGES else _any
            args = [read(item, f"{at}[{i}]") for i, item in items]
        elif key == "transforms" and isinstance(x, Mapping) and _name_key(x) is None:
            kwargs[key] = {label: _stage(item, f"{at}.{label}") for label, item in x.items()}
        elif key in _STAGES:
            kwargs[key] = _stage(x, at)
        else:
            kwargs[key] = _value(x, kind_of(declared(build)[parameter.name]), at)
    limits.check_arguments(build.__name__, kwargs, where)
    return args, kwargs


def _any(x: object, where: str) -> Any:
    return _value(x, None, where)


def _pair(x: Any, where: str) -> tuple[Any, Any]:
    if not (is_list(x) and len(x) == 2):
        raise Misuse(f"{where} must be a pair of a name and a transform, but is {x!r}.")
    return x[0], _stage(x[1], f"{where}[1]")


def _injected(given: Mapping[Any, Any], where: str) -> Any:
    keys = [*inspect.signature(inject_hyperparams).parameters, "arguments"]
    options = _matched(given, keys, f"{where}: inject_hyperparams")
    name, arguments = options.pop("inner_factory", None), options.pop("arguments", {})
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise Misuse(f"{where} needs a name as `inner_factory`, and a dict as `arguments`.")
    factory = CONSTRUCTORS[_known_name(name, list(CONSTRUCTORS), f"{where}.inner_factory")]
    args, kwargs = _arguments(factory, arguments, f"{where}.arguments")
    with _at(where):
        return inject_hyperparams(factory, **options)(*args, **kwargs)


def _tagged(tag: str, given: Mapping[Any, Any], where: str) -> Any:
    """A value that JSON or TOML lacks."""
    field = _TAGS[tag]
    given = _matched(given, [field] if field else [], f"{where}: {tag}")
    if field is None:
        return None
    content = _any(given.get(field), f"{where}.{field}")
    with _at(where):
        return _MAKERS[tag](content)


def _matched(given: Mapping[Any, Any], known: Iterable[str], owner: str) -> dict[str, Any]:
    known, matched = list(known), {}
    for key, x in given.items():
        name = _match(key, known)
        if name is None:
            raise Misuse(f"{owner} has no argument {key!r}.{hints.for_argument(key, known)}")
        if name in matched:
            raise Misuse(f"{owner} is given `{name}` twice.")
        matched[name] = x
    return matched


def _known_name(name: str, known: list[str], where: str) -> str:
    found = _match(name, known)
    if found is None:
        raise Misuse(f"{where}: there is no {name!r}.{hints.for_name(name, known)}")
    return found


def _match(word: Any, known: list[str]) -> str | None:
    return {folded(name): name for name in known}.get(folded(word))


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    """Puts the place in the config in front of a constructor's complaint."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"from_config: {where}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise Misuse(f"{where}: {error}") from None
    except RecursionError:
        raise Misuse(
            f"{where}: its wrappers are nested too deeply. The limit is {limits.MAX_WRAPPERS}."
        ) from None


def _name_key(x: Any) -> Any:
    keys = x if isinstance(x, Mapping) else ()
    return next((key for key in keys if folded(key) == "name" and isinstance(x[key], str)), None)
