"""The mathematics: each op's gradient, in ordinary ops. Every module here registers its rules."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
