"""The Python face of the engine."""

from corewise._engine.api.llm import LLM
from corewise._engine.api.streams import AsyncStream, Stream
from corewise._engine.outputs import Logprob, Output, Piece, Stats, ToolCall
from corewise._engine.profile import Profile

__all__ = ["LLM", "AsyncStream", "Logprob", "Output", "Piece", "Profile", "Stats", "Stream", "ToolCall"]
