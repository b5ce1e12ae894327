"""The Python face of the engine."""

from corewise._api.llm import LLM
from corewise._api.streams import AsyncStream, Stream
from corewise._engine import Logprob, Output, Piece, Profile, Stats, ToolCall

__all__ = ["LLM", "AsyncStream", "Logprob", "Output", "Piece", "Profile", "Stats", "Stream", "ToolCall"]
