"""Models as `/api/tags`, `/api/ps` and `/api/show` describe them."""

from corewise._engine.api.kinds import ChatModel
from corewise._engine.api.prompts import PromptProcessor
from corewise._server.catalog import ServedModel
from corewise._server.fields import Object
from corewise._server.ollama.answer import timestamp
from corewise._server.pool import LoadedStatus

_NEVER = "2262-01-01T00:00:00Z"
"""Clients need a date. Some count nanoseconds in 64 bits, which end in that year."""

_TEMPLATE_INPUTS = {"completion": "Prompt", "tools": "Tools", "thinking": "Think", "insert": "Suffix"}


def listed(model: ServedModel) -> Object:
    return _summary(model) | {"modified_at": timestamp(model.modified_at), "size": model.size_bytes}


def running(status: LoadedStatus) -> Object:
    return _summary(status.model) | {
        "size": status.memory_bytes,
        "size_vram": 0,
        "context_length": status.context,
        "expires_at": _NEVER if status.expires_at is None else timestamp(status.expires_at),
    }


def shown(model: ServedModel, context: int) -> Object:
    """It reads the tokenizer, so it blocks. `context` is what a request can really use.

    `template` only names the inputs that a Go template would read, since clients look there for `.Suffix`.
    """
    opened, capabilities = model.reopen(), list(model.capabilities)
    if isinstance(opened, ChatModel):
        prompts = PromptProcessor(opened.source, opened.config.template)
        more = {"tools": prompts.can_chat, "thinking": prompts.can_reason, "insert": prompts.can_infill}
        capabilities += [name for name, has in more.items() if has]
    config = opened.checkpoint.config
    sizes = {
        "context_length": context,
        "embedding_length": config.get("hidden_size"),
        "block_count": config.get("num_hidden_layers"),
    }
    inputs = (name for capability, name in _TEMPLATE_INPUTS.items() if capability in capabilities)
    return {
        "details": _details(model),
        "capabilities": capabilities,
        "modified_at": timestamp(model.modified_at),
        "parameters": f"num_ctx {context}",
        "template": "".join(f"{{{{ .{name} }}}}" for name in inputs),
        "model_info": {
            "general.architecture": model.family,
            "general.basename": model.name,
            "general.parameter_count": model.parameters,
            **{f"{model.family}.{key}": size for key, size in sizes.items() if isinstance(size, int)},
        },
    }


def _summary(model: ServedModel) -> Object:
    """Every name has a tag, since clients add `:latest` to one that has none before they look for it here."""
    name = model.name if ":" in model.name else f"{model.name}:latest"
    return {"name": name, "model": name, "digest": model.digest, "details": _details(model)}


def _details(model: ServedModel) -> Object:
    millions = model.parameters / 1e6
    return {
        "parent_model": "",
        "format": "corewise",
        "family": model.family,
        "families": [model.family],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M",
        "quantization_level": model.format,
    }
