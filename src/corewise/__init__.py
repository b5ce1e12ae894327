"""Language models on CPUs, with kernels compiled for the machine they run on.

The public interface is the names here and in `corewise.vision`, `corewise.harness.CorewiseLM` and
`corewise.ray.build_app`. Modules that begin with an underscore may change at any time.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corewise._errors import ContextError, CorewiseError, EngineError

if TYPE_CHECKING:
    from corewise._engine.api import (
        LLM,
        AsyncStream,
        Logprob,
        Output,
        Piece,
        Profile,
        Stats,
        Stream,
        ToolCall,
    )
    from corewise._engine.embedding.api import Embedder, Reranker

__version__ = "0.1.0"
__all__ = [
    "LLM", "AsyncStream", "ContextError", "CorewiseError", "Embedder", "EngineError", "Logprob", "Output",
    "Piece", "Profile", "Reranker", "Stats", "Stream", "ToolCall",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Loads NumPy and LLVM on first use, so that `corewise --help` need not."""
    if name in ("Embedder", "Reranker"):
        return getattr(import_module("corewise._engine.embedding.api"), name)
    if name in __all__:
        return getattr(import_module("corewise._engine.api"), name)
    raise AttributeError(f"module 'corewise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
