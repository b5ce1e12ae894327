"""`/ps`, which `corewise ps` reads."""

from typing import Any

from fastapi import FastAPI

from corewise._server.pool import ModelPool


def add_status_route(api: FastAPI, models: ModelPool) -> None:
    @api.get("/ps")
    async def loaded_models() -> dict[str, Any]:
        entries = []
        for status in models.loaded():
            model, fields = status.model, status._asdict()
            del fields["model"]
            entries.append({"name": model.name, "kind": model.kind, "format": model.format, **fields})
        return {"models": entries}
