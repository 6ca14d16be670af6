"""Holds one file for each family of models, which says how its publisher saves it. Each defines `PUBLISHER`."""

import importlib
import pkgutil
from functools import cache

from support.publisher import Publisher


@cache
def publishers():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}").PUBLISHER for name in names]


def publisher_of(config):
    """The families without a file here are those of `support.published`, which `Publisher` itself describes."""
    return next((each for each in publishers() if config["model_type"] in each.model_types), Publisher())
