"""OpenAI's API over one `LLM`.

Each of its three ways to generate has a module, which turns a request's fields into an `ReplicaConfig` for the
`GenerationService` and has a `ResponseFormatter` for what comes back. `GenerationResponse` runs that exchange, streamed or not.
"""

from corewise._server.app import create_app
from corewise._server.service import GenerationService

__all__ = ["GenerationService", "create_app"]
