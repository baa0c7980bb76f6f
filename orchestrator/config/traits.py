"""Facts about a key that other code acts on, declared on the key's field.

checkpoint_every: Annotated[PositiveInt | None, Trait.OPERATIONAL] = None
"""

from enum import Enum, auto
from functools import cache
from typing import Any

from orchestrator.config.keys import Parts, descend
from orchestrator.config.section import Section


class Trait(Enum):
    OPERATIONAL = auto()
    """It changes no result, so it may change on resume."""
    PLACEMENT = auto()
    """It only moves the run to other hardware, so it may change on resume."""
    LENGTH = auto()
    """It says how long a stage trains, so a resume may raise it. A stage's own key of this kind,
    if it is set, takes the place of `training.steps`."""
    FIXED_ONCE_BEGUN = auto()
    """A stage's checkpoints depend on it, so not even a forced resume may change it."""
    RUN_WIDE = auto()
    """It has one value for the whole run, so a stage cannot override it."""
    RL_ONLY = auto()
    """It is read only by a stage that trains on rollouts."""
    GRADING = auto()
    """It decides the rewards of an environment that has no `graders`."""


@cache
def keys_with(trait: Trait, section: type[Section]) -> tuple[str, ...]:
    """The names of the section's own fields that have the trait."""
    return tuple(name for name in section.model_fields if trait in _traits(section, name))


def traits_at(root: Section, parts: Parts) -> set[Trait]:
    """The traits of a key below `root`, including those of the tables that contain it."""
    found: set[Trait] = set()
    node: Any = root
    for part in parts:
        if isinstance(node, list) and not part.isdecimal():
            node = descend(node, "0")  # a single [environment] is written without its index
        if isinstance(node, list):
            node = descend(node, part)
        elif isinstance(node, Section) and part in type(node).model_fields:
            found |= _traits(type(node), part)
            node = getattr(node, part)
        else:
            break
    return found


def _traits(section: type[Section], name: str) -> set[Trait]:
    """A subclass that redefines a field, to change its default, keeps the field's traits."""
    owners = (owner for owner in section.__mro__ if issubclass(owner, Section))
    fields = (owner.model_fields[name] for owner in owners if name in owner.model_fields)
    return {each for field in fields for each in field.metadata if isinstance(each, Trait)}
