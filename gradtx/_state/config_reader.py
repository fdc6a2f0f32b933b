"""Building an optimizer from plain data, which may have been typed by hand."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gradtx._core.arguments import Boolean, Kind, Number, OneOf, kind_of
from gradtx._core.chain import chain
from gradtx._core.errors import Misuse, blaming, listing, nearest
from gradtx._core.selectors import MaskKind
from gradtx._core.transform import Transform
from gradtx._core.values import CONSTRUCTORS, Value
from gradtx._schedule import Curve, Each, Keywords, ScalesByStep
from gradtx._wrappers.injection import inject_hyperparams
from gradtx.schedules import warmup_cosine_decay_schedule

MAX_DEPTH, MAX_VALUES, MAX_STAGES = 100, 100_000, 200

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NONE = ("none", "null")
_STAGES = ("stages", "inner", "opt", "base_optimizer", "transforms")  # They hold transforms.
_TAGS = {"none": None, "float": "value", "tuple": "items", "dict": "items"}


def from_config(config: Any) -> Any:
    """The transform, schedule or selector that `config` describes. It is `to_config`'s inverse.

    Names and keys may be in any case, and numbers may be strings. Where a transform is expected, a
    list is a chain, and a bare name is a call without arguments. A config cannot import or run
    code. It may be nested 100 deep, and hold 100,000 values and 200 stages in a chain.

    Examples:
        >>> gradtx.from_config(["skip_nonfinite", {"name": "AdamW", "learning_rate": "1e-3"}])
        chain(skip_nonfinite(), adamw(learning_rate=0.001))
    """
    with blaming("from_config"):
        check_size(config)
        built = _stage(config, "config")
        if not isinstance(built, Value):
            raise Misuse(f"config describes {built!r}, not a transform, schedule or selector.")
        return built


def folded(name: Any) -> str:
    """A name without what people spell in different ways."""
    return re.sub(r"[-_\s]", "", str(name)).lower()


def key_of(parameter: inspect.Parameter) -> str:
    return "stages" if parameter.name == "args" else parameter.name


def check_size(config: Any) -> None:
    """Refuses what is not data, and what is too large, as cycles and YAML's aliases can make it."""
    waiting, values = [(config, 0)], 1
    while waiting:
        x, depth = waiting.pop()
        if not (isinstance(x, Mapping) or _is_list(x)):
            if not (x is None or isinstance(x, str | int | float)):
                raise Misuse(f"a config is plain data, but it holds a {type(x).__name__}.")
            continue
        values += len(x)
        if depth >= MAX_DEPTH:
            raise Misuse(f"the config is nested deeper than the limit of {MAX_DEPTH}.")
        if values > MAX_VALUES:
            raise Misuse(f"the config has more than {MAX_VALUES:,} values.")
        waiting += [(item, depth + 1) for item in (x.values() if isinstance(x, Mapping) else x)]


def _stage(x: Any, where: str) -> Any:
    if _is_list(x):
        stages = [_stage(item, f"{where}[{i}]") for i, item in enumerate(x)]
        with _at(where):
            return chain(*_few(stages))
    if isinstance(x, str):
        return _build(x, {}, where)
    if _name_key(x) is None:
        found = f"has only the keys {listing(x)}" if x and isinstance(x, Mapping) else f"is {x!r}"
        raise Misuse(f"{where} must be a dict with a `name`, or a list of them, but {found}.")
    return _value(x, None, where)


def _value(x: Any, kind: Kind | None, where: str) -> Any:
    if (key := _name_key(x)) is not None:
        built = _build(x[key], {k: item for k, item in x.items() if k != key}, where)
        if isinstance(kind, Number) and isinstance(built, Value) and not isinstance(built, Curve):
            raise Misuse(f"{where} must be a schedule or a number, but is {built!r}.")
        return built
    if isinstance(x, str):
        return _word(x, kind)
    if _is_list(x):
        kind = kind.kind if isinstance(kind, Each) else kind
        return [_value(item, kind, f"{where}[{i}]") for i, item in enumerate(x)]
    if not isinstance(x, Mapping):
        return x
    if isinstance(kind, Keywords):
        return _arguments(warmup_cosine_decay_schedule, x, where)[1]
    if isinstance(kind, Number):
        raise Misuse(f"{where} must be a number, or a schedule with a `name`, but is {dict(x)}.")
    if not isinstance(kind, ScalesByStep):
        return {key: _value(item, kind, f"{where}.{key}") for key, item in x.items()}
    scales = {_value(k, kind, where): _value(item, kind, f"{where}.{k}") for k, item in x.items()}
    if len(scales) < len(x):
        raise Misuse(f"{where} has one step twice, among {listing(x)}.")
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
    return text if isinstance(kind, Number) else word


def _build(name: str, given: Mapping[Any, Any], where: str) -> Any:
    name = _match(name, [*CONSTRUCTORS, "inject_hyperparams", *_TAGS], f"{where}: there is no")
    if name in _TAGS:
        return _tagged(name, given, where)
    if name == "inject_hyperparams":
        return _injected(given, where)
    args, kwargs = _arguments(CONSTRUCTORS[name], given, where)
    with _at(where):
        return CONSTRUCTORS[name](*_few(args), **kwargs)


def _arguments(
    build: Callable[..., Any], given: Mapping[Any, Any], where: str
) -> tuple[list[Any], dict[str, Any]]:
    parameters = {key_of(p): p for p in inspect.signature(build).parameters.values()}
    args, kwargs = [], {}
    for key, x in _matched(given, parameters, f"{where}: {build.__name__}").items():
        parameter, at = parameters[key], f"{where}.{key}"
        if parameter.kind is parameter.VAR_POSITIONAL:
            items = enumerate(x if _is_list(x) else [x])
            read = _pair if build.__name__ == "named_chain" else _stage if key in _STAGES else _any
            args = [read(item, f"{at}[{i}]") for i, item in items]
        elif key == "transforms" and isinstance(x, Mapping) and _name_key(x) is None:
            kwargs[key] = {label: _stage(item, f"{at}.{label}") for label, item in x.items()}
        elif key in _STAGES:
            kwargs[key] = _stage(x, at)
        else:
            kwargs[key] = _value(x, kind_of(parameter.annotation), at)
    return args, kwargs


def _few(parts: list[Any]) -> list[Any]:
    """Checking a chain takes time quadratic in its length, so that has a limit too."""
    stages = (x[1] if isinstance(x, tuple) and len(x) == 2 else x for x in parts)
    if sum(len(x._links()) for x in stages if isinstance(x, Transform)) > MAX_STAGES:
        raise ValueError(f"the chain has more than {MAX_STAGES} stages.")
    return parts


def _any(x: Any, where: str) -> Any:
    return _value(x, None, where)


def _pair(x: Any, where: str) -> tuple[Any, Any]:
    if not (_is_list(x) and len(x) == 2):
        raise Misuse(f"{where} must be a pair of a name and a transform, but is {x!r}.")
    return x[0], _stage(x[1], f"{where}[1]")


def _injected(given: Mapping[Any, Any], where: str) -> Any:
    keys = [*inspect.signature(inject_hyperparams).parameters, "arguments"]
    options = _matched(given, keys, f"{where}: inject_hyperparams")
    name, arguments = options.pop("inner_factory", None), options.pop("arguments", {})
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise Misuse(f"{where} needs a name as `inner_factory`, and a dict as `arguments`.")
    factory = CONSTRUCTORS[_match(name, CONSTRUCTORS, f"{where}.inner_factory: there is no")]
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
        return {"float": float, "tuple": tuple, "dict": dict}[tag](content)


def _matched(given: Mapping[Any, Any], known: Iterable[str], owner: str) -> dict[str, Any]:
    known, matched = list(known), {}
    for key, x in given.items():
        name = _match(
            key, known, f"{owner} has no argument", f" It takes {listing(known, 99) or 'none'}."
        )
        if name in matched:
            raise Misuse(f"{owner} is given `{name}` twice.")
        matched[name] = x
    return matched


def _match(word: Any, known: Iterable[str], failure: str, more: str = "") -> str:
    names = {folded(name): name for name in known}
    if folded(word) in names:
        return names[folded(word)]
    # An abbreviation, such as "lr", is nearer than what merely shares letters with it.
    initials = [x for x in names.values() if "".join(y[:1] for y in x.split("_")) == folded(word)]
    near = listing(initials) or nearest(str(word)[:100].lower(), names.values())
    raise Misuse(f"{failure} {word!r}.{f' Nearest: {near}.' * bool(near)}{more}")


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    """Puts the place in the config in front of a constructor's complaint."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"from_config: {where}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise Misuse(f"{where}: {error}") from None


def _name_key(x: Any) -> Any:
    keys = x if isinstance(x, Mapping) else ()
    return next((key for key in keys if folded(key) == "name" and isinstance(x[key], str)), None)


def _is_list(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes)
