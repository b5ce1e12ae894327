"""Tiny random models of the newer families, with a module for each group of them.

A module has
    VARIANTS   name: config.json
    LAYOUTS    model_type: a function that fills `RandomTensors` as the published checkpoints are laid out
    MISTAKES   (name, changes to config.json) that the stored logits must expose
    CONVERTED  (name, GGUF architecture, *flags) for llama.cpp's converter
    ONE_RANK   the names of those that ranks cannot split
    WITH_MTP   the names of those that have a head for multi-token prediction, if any have
"""

import pkgutil
from importlib import import_module

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

VARIANTS = {name: config for module in _MODULES for name, config in module.VARIANTS.items()}
LAYOUTS = {name: layout for module in _MODULES for name, layout in module.LAYOUTS.items()}
MISTAKES = [mistake for module in _MODULES for mistake in module.MISTAKES]
ONE_RANK = [name for module in _MODULES for name in module.ONE_RANK]
WITH_MTP = [name for module in _MODULES for name in getattr(module, "WITH_MTP", [])]
CONVERTED = [case for module in _MODULES for case in module.CONVERTED]
