"""What to write instead, for the names and keys that other libraries' configs use.

They are not read as they are, because the same optimizer has other defaults in those libraries.
"""

import difflib
import re
from collections.abc import Iterable, Mapping

from gradtx._spec.errors import quoted

# Each spelling, folded, and the arguments that it may stand for. Most constructors have only one.
_SYNONYMS = {
    "lr": ["learning_rate", "max_learning_rate"],
    "learningrate": ["max_learning_rate"],
    "beta1": ["b1"],
    "beta2": ["b2"],
    "beta3": ["b3"],
    "b1": ["betas"],
    "b2": ["betas"],
    "epsilon": ["eps"],
    "alpha": ["decay"],
    "rho": ["decay"],
    "momentum": ["beta", "b1"],
    "usebiascorrection": ["bias_correction"],
    "useklshampoo": ["kl"],
    "weightdecay": ["weight_decay_rate"],
}
_BESIDE_NAME = "Write the arguments beside `name`, not in a dict of their own."
_ADVICE = {
    "amsgrad": "AMSGrad is the optimizer 'amsgrad'.",
    "clipnorm": "Put the stage 'clip_by_norm' before the optimizer.",
    "clipvalue": "Put the stage 'clip' before the optimizer.",
    "globalclipnorm": "Put the stage 'clip_by_global_norm' before the optimizer.",
    "maxgradnorm": "Put the stage 'clip_by_global_norm' before the optimizer.",
    **dict.fromkeys(["args", "config", "initargs", "kwargs", "params"], _BESIDE_NAME),
}
_NAME_KEYS = ("type", "target", "class", "classname", "classpath", "kind", "opt", "optimizer")


def folded(name: object) -> str:
    """A name without what people spell in different ways."""
    return re.sub(r"[-_\s]", "", str(name)).lower()


def for_argument(key: object, known: list[str]) -> str:
    word, betas = folded(key), [name for name in ("b1", "b2", "b3") if name in known]
    if word == "betas" and betas:
        hint = f" Write its numbers as {quoted(betas)}."
    elif word == "betas" and "adam_b1" in known:
        hint = " Write AdamW's as 'adam_b1', 'adam_b2', and Muon's as 'beta'."
    elif word in _ADVICE:
        hint = f" {_ADVICE[word]}"
    elif meant := [name for name in _SYNONYMS.get(word, ()) if name in known]:
        hint = f" Nearest: {meant[0]!r}."
    else:
        hint = _nearest(str(key), known)
    return f"{hint} It takes {quoted(known, 99) or 'none'}."


def for_name(name: object, known: list[str]) -> str:
    module, _, last = str(name).rpartition(".")
    same = [x for x in known if folded(x) == folded(last)]
    hint = f" Write {same[0]!r}." if same else _nearest(last, known)
    if module.lower().startswith(("torch", "keras", "tf.", "tensorflow")):
        hint += " Its arguments and defaults differ from that library's: see the porting guide."
    return hint


def for_missing_name(given: object) -> str:
    """For a dict that should describe a call, but has no key `name`."""
    if not isinstance(given, Mapping):
        return ""
    for key, value in given.items():
        if folded(key) in _NAME_KEYS and isinstance(value, str):
            return f" Write `name` in place of `{key}`."
        if folded(key) == "optimizer":
            return f" Pass what is under `{key}`, not the whole file."
    return ""


def _nearest(word: str, known: Iterable[str]) -> str:
    """Only names that are really alike. The least unlike one would be a wrong hint."""
    word, names = folded(word[:100]), {folded(name): name for name in known}
    # An abbreviation, such as "wd", is nearer than what merely shares letters with it.
    initials = [x for x in names.values() if "".join(y[:1] for y in x.split("_")) == word]
    containing = [name for key, name in names.items() if len(word) > 2 and word in key]
    similar = [names[key] for key in difflib.get_close_matches(word, names, cutoff=0.65)]
    near = initials or list(dict.fromkeys(containing + similar))[:3]
    return f" Nearest: {quoted(near)}." if near else ""
