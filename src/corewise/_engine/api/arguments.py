"""The arguments of an `LLM` that is yet to be loaded: checked, and fitted to a share of memory."""

import inspect
from collections.abc import Mapping
from typing import Any

from corewise._engine.api.llm import LLM
from corewise._engine.api.loading import ModelSource, models_to_run, plan_budget
from corewise._engine.api.settings import EngineConfig, check_settings
from corewise._models.convert import WeightLoader


def settings_of(arguments: Mapping[str, Any]) -> EngineConfig:
    """Refuses what `LLM` would, short of opening a file."""
    call = inspect.signature(LLM).bind(**arguments)
    call.apply_defaults()
    return check_settings(
        **{name: call.arguments[name] for name in inspect.signature(check_settings).parameters}
    )


def within_memory(arguments: Mapping[str, Any], memory_bytes: int, who: str) -> dict[str, Any]:
    """Fixes `max_context` and `kv_memory` at what `LLM` would choose on a machine with only that much.

    `who` is named in the message if it is too little.
    """
    settings, draft = settings_of(arguments), arguments.get("draft")
    target = ModelSource.open(arguments["model"], arguments.get("revision"))
    models = models_to_run(target, None if draft is None else ModelSource.open(draft), settings)
    needs = [
        each.needs(WeightLoader(each.checkpoint, each.graph, settings.weights), settings) for each in models
    ]
    name, context = f"{who} of {target.checkpoint.name}", target.checkpoint.config.max_positions
    budget = plan_budget(name, context, needs, memory_bytes, settings)
    kv_bytes = sum(each.page * budget.pages_of(each, needs[0]) for each in needs)
    return {**arguments, "max_context": budget.context, "kv_memory": kv_bytes}
