"""Requests and their way to completion: pages, prefix cache, scheduling, sampling and speculation."""

from corewise._engine.budget import KVBudget, MemoryRequirements, plan_memory
from corewise._engine.engine import Engine, EngineLoad
from corewise._engine.pages import CacheNamespace, PagingSpec
from corewise._engine.profile import Profile
from corewise._engine.request import LogitsHook, Request, RequestSpec
from corewise._engine.results import Logprob, Output, Piece, Stats, ToolCall, joined, joined_calls
from corewise._engine.runner import LocalRunner, ModelRunner
from corewise._engine.sampling import MAX_DEPTH, SamplingParams
from corewise._engine.scheduler import POLICIES, BatchLimits
from corewise._engine.stepper import EngineCore

__all__ = [
    "MAX_DEPTH",
    "POLICIES",
    "BatchLimits",
    "CacheNamespace",
    "Engine",
    "EngineCore",
    "EngineLoad",
    "KVBudget",
    "LocalRunner",
    "LogitsHook",
    "Logprob",
    "MemoryRequirements",
    "ModelRunner",
    "Output",
    "PagingSpec",
    "Piece",
    "Profile",
    "Request",
    "RequestSpec",
    "SamplingParams",
    "Stats",
    "ToolCall",
    "joined",
    "joined_calls",
    "plan_memory",
]  # fmt: skip
