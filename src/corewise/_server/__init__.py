"""OpenAI's API over one `LLM`.

Each of its three ways to generate has a module, which turns a request's fields into an `Order` for the
`Service` and has a `Writer` for what comes back. `Reply` runs that exchange, streamed or not.
"""

from corewise._server.app import create_app
from corewise._server.service import Service

__all__ = ["Service", "create_app"]
