"""Finds the kinds of block and of residual connection in `rapidmoe.layers`, so that no list has to name them."""

import importlib
import pkgutil
from functools import reduce
from operator import or_
from typing import Any, TypeVar

from rapidmoe import layers

_Base = TypeVar("_Base")


def kinds_of(base: type[_Base]) -> list[type[_Base]]:
    """Returns the classes in `rapidmoe.layers` that derive directly from `base`, in the order of their names."""
    for module in pkgutil.iter_modules(layers.__path__):
        if not module.ispkg:
            importlib.import_module(f"{layers.__name__}.{module.name}")
    return sorted(base.__subclasses__(), key=lambda kind: kind.__name__)


def union_of(base: type) -> Any:
    """Returns the union of those classes. With that as a field's type, msgspec tells them apart by their tags."""
    return reduce(or_, kinds_of(base))
