"""Which new parameter each old one has become."""

import collections
from collections.abc import Callable, Mapping

from gradtx._spec.arguments import wrong_type
from gradtx._spec.errors import Misuse, nearest, quoted
from gradtx._spec.trees import Tree, dtype_of

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def successors(old: Tree, new: Tree, rename: Rename) -> dict[int, int | None]:
    """The new position of each old one. `None` if `rename` drops it, and absent if it is gone."""
    function = _as_function(rename, old.paths)
    by_keys = {keys: i for i, keys in enumerate(new.keys) if dtype_of(new.values[i]) is not None}
    by_path = {new.paths[i]: i for i in by_keys.values()}
    found: dict[int, int | None] = {}
    for at, (keys, path) in enumerate(zip(old.keys, old.paths, strict=True)):
        if dtype_of(old.values[at]) is None:
            continue
        target = function(path)
        if target is None:
            found[at] = None
        elif not isinstance(target, str):
            raise wrong_type(f"migrate_state: the new name of {path!r}", "a path or None", target)
        elif target == path and keys in by_keys:  # Different keys may be spelled alike.
            found[at] = by_keys[keys]
        elif target in by_path:
            found[at] = by_path[target]
        elif target != path:
            raise Misuse(
                f"`rename` turns {path!r} into {target!r}, which `new_params` lacks. The nearest "
                f"paths are {nearest(target, by_path)}."
            )
    for position, n in collections.Counter(found.values()).items():
        if position is not None and n > 1:
            rivals = [old.paths[at] for at, x in found.items() if x == position]
            raise Misuse(f"under `rename`, {quoted(rivals)} all become {new.paths[position]!r}.")
    return found


def _as_function(rename: Rename, paths: list[str]) -> Callable[[str], str | None]:
    if rename is None or callable(rename):
        return rename or (lambda path: path)
    is_mapping = isinstance(rename, Mapping)
    if not (is_mapping and all(isinstance(x, str | None) for x in (*rename, *rename.values()))):
        raise wrong_type("migrate_state: `rename`", "a dict of paths, or a function", rename)

    def starts(path: str) -> list[str]:
        """The path and the modules round it, innermost first."""
        parts = path.split("/")
        return ["/".join(parts[:n]) for n in range(len(parts), -1, -1)]

    known = {start for path in paths for start in starts(path)}
    for key in (key for key in rename if key not in known):
        raise Misuse(
            f"`rename` has the key {key!r}, which is no parameter or module of `old_params`. The "
            f"nearest are {nearest(str(key), sorted(known - {''}))}."
        )

    def renamed(path: str) -> str | None:
        start = next((x for x in starts(path) if x in rename), None)
        if start is None:
            return path
        target, rest = rename[start], path[len(start) :].removeprefix("/")
        return None if target is None else "/".join(filter(None, (target, rest)))

    return renamed
