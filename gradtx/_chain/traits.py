"""What stages declare about themselves, so that the engine need not know their classes."""

import enum


class Trait(enum.Flag):
    NONE = 0
    SKIPS_STEPS = enum.auto()
    """It decides whether the stages after it take a step."""
    COMBINES_CALLS = enum.auto()
    """What it hands on is made of the gradients of several calls."""
    UNSCALES = enum.auto()
    """The gradients that reach it are multiplied by its `loss_scale`, which it takes out."""
    REARRANGES = enum.auto()
    """It hands on stacks or shards in place of the leaves."""
    ROUNDS_PARAMS = enum.auto()
    """It decides how narrow parameters are rounded."""
    IS_FACTOR = enum.auto()
    """It multiplies by a number of the user's choice, which may serve as the learning rate."""
    DECAYS = enum.auto()
    """It moves the leaves that it reaches towards zero, whatever their gradients."""
    AFTER_STEP = enum.auto()
    """It takes the update that it is given to be the final one."""
    READS_NORM = enum.auto()
    """It needs the norm of all its leaves before any of them can go on."""
    IS_BYPASSED = enum.auto()
    """Some leaves go past the stages that it governs, and are still trained."""
    FREEZES = enum.auto()
    """Some leaves go no further, and never change."""
    FOREIGN = enum.auto()
    """Its code is someone else's, so nothing is known of what it does."""


ANY_KEYWORD = "**"
"""Among the keywords that a stage reads, this stands for all."""

READERS: dict[str, str] = {}
"""The keywords of `update` that mean nothing unless a stage reads them, and which stages do."""


def own_keyword(name: str, readers: str) -> str:
    """Declares a keyword of `update`, so that passing it in vain is refused."""
    READERS[name] = readers
    return name
