"""Errors that say which stage and which leaves they are about."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping

NO_PARAMS = "it needs the parameters. Pass `params`, as in `update(grads, state, params)`."
OVERWRITTEN = (
    "`optax.tree.set(state, {}=...)` does that, because it takes the stage's name for a field. Go "
    "back to the state before it, and use `gradtx.set_hyperparams`, or build the optimizer with "
    "`gradtx.optax`, whose state is Optax's."
)


class Misuse(ValueError):
    """Raised by code that does not know which stage it is running for."""


@contextlib.contextmanager
def blaming(title: str) -> Iterator[None]:
    """Puts the name of the stage in front of a `Misuse`."""
    try:
        yield
    except Misuse as error:
        raise ValueError(f"{title}: {error}") from None


def quoted(names: Iterable[object], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def sentences(lists: Mapping[str, Iterable[object]]) -> str:
    """For each list that is not empty, a sentence that starts with its key."""
    listed = {start: quoted(names) for start, names in lists.items()}
    return "".join(f" {start} {names}." for start, names in listed.items() if names)


def nearest(word: str, known: Iterable[str], most: int = 3) -> str:
    """The known names that are most like `word`, those that contain it first."""
    known, core = list(known), word.strip("*/").lower()
    containing = [name for name in known if core in name.lower()]
    similar = difflib.get_close_matches(word, known, n=most, cutoff=0)
    return quoted(list(dict.fromkeys(containing + similar))[:most])


def warn(message: str | Warning) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
