"""The bodies that apps and agents send: their fields, values and schemas, with short texts of our own.

Those of the apps were written from their source, and those of the agents from what they sent.
"""

import pytest

from support.replies import saying
from support.server import MODEL, events

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
SAID = {"role": "assistant", "content": "Hi."}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TEXT = {"type": "string"}
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
SAFE_INTEGER = 2**53 - 1


def record(*required, closed=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False} if closed else schema


def tool(name, parameters):
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters},
    }


def round_trip(name, result="Done", call=(), **fields):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": "{}"}, **dict(call)}
    return [
        {"role": "assistant", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


def said(role, *texts, **fields):
    kind = "output_text" if role == "assistant" else "input_text"
    return {
        "type": "message",
        "role": role,
        "content": [{"type": kind, "text": text} for text in texts],
        **fields,
    }


# Open WebUI passes on every advanced parameter that its user has switched on, Ollama's too.
WEBUI_PARAMETERS = {
    "seed": 0, "stop": ["User:"], "temperature": 0.8, "reasoning_effort": "medium",
    "logit_bias": {"70": -100}, "max_tokens": 128, "top_k": 40, "top_p": 0.9, "min_p": 0.0,
    "frequency_penalty": 1.1, "presence_penalty": 0.0, "mirostat": 0, "mirostat_eta": 0.1,
    "mirostat_tau": 5.0, "repeat_last_n": 64, "tfs_z": 1, "repeat_penalty": 1.1, "use_mmap": True,
    "use_mlock": True, "think": True, "keep_alive": "5m", "num_keep": 24, "num_ctx": 2048, "num_batch": 512,
    "num_thread": 2, "num_gpu": 0,
}  # fmt: skip
WEBUI_SEARCH = record("query", query=TEXT, count={"type": "integer", "default": 5})
MARKED_RESULT = [{"type": "text", "text": "Done", "cache_control": {"type": "ephemeral"}}]
OPEN_WEBUI = {
    "chat": ("/v1/chat/completions", {"messages": [SYSTEM, USER], **WITH_USAGE, **WEBUI_PARAMETERS}),
    "title": ("/v1/chat/completions", {"messages": [USER], "stream": False, "max_tokens": 1000}),
    "tools": (
        "/v1/chat/completions",
        {
            "messages": [USER, *round_trip("search", MARKED_RESULT, {"index": 0}, content="")],
            "tools": [tool("search", WEBUI_SEARCH)],
            "stream": True,
        },
    ),
    "continue": (
        "/v1/chat/completions",
        {
            "messages": [USER, SAID],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "stream": True,
        },
    ),
    "responses": (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [said("user", "Hello"), said("assistant", "Hi."), said("user", "More")],
            "tools": [{"type": "function", "name": "search", "parameters": WEBUI_SEARCH, "strict": False}],
            "stream": True,
            "max_output_tokens": 128,
            **{
                name: WEBUI_PARAMETERS[name]
                for name in ("top_k", "reasoning_effort", "num_ctx", "keep_alive")
            },
        },
    ),
}

EDITS = {"type": "array", "items": record("old", "new", old=TEXT, new=TEXT, replace_all={"type": "boolean"})}
THOUGHT = {"reasoning": "Hm.", "reasoning_content": "Hm.", "reasoning_details": [{"signature": "a"}]}
CODE_STOPS = ["<|endoftext|>", "<|fim_prefix|>", "<|fim_middle|>", "/src/", "#- coding: utf-8", "```"]
CONTINUE = {
    "agent": (
        "/v1/chat/completions",
        {
            "messages": [SYSTEM, USER, *round_trip("multi_edit", content=" ", **THOUGHT)],
            "tools": [tool("multi_edit", record("filepath", "edits", filepath=TEXT, edits=EDITS))],
            "max_tokens": 4096,
            "parallel_tool_calls": False,
            **WITH_USAGE,
        },
    ),
    "apply": (
        "/v1/chat/completions",
        {
            "messages": [USER],
            "max_tokens": 4096,
            "prediction": {"type": "content", "content": "a"},
            **WITH_USAGE,
        },
    ),
    "autocomplete": (
        "/v1/completions",
        {"prompt": "def f(", "max_tokens": 4096, "temperature": 0.01, "stop": CODE_STOPS, "stream": True},
    ),
    "llama.cpp": ("/completion", {"prompt": "def f(", "n_predict": 4096, "stop": CODE_STOPS, "stream": True}),
}

LINE = {"anyOf": [{"type": "integer", "exclusiveMinimum": 0, "maximum": SAFE_INTEGER}, {"type": "null"}]}
FILES = {"type": "array", "items": record("path", closed=True, path=TEXT, start_line=LINE, end_line=LINE)}
CLINE = {
    "act": (
        "/v1/chat/completions",
        {
            "messages": [SYSTEM, USER, *round_trip("read_files", content=None, reasoning_content="Hm.")],
            "tools": [
                tool("read_files", DRAFT | record("files", closed=True, files=FILES)),
                tool(
                    "run_commands",
                    DRAFT | record("commands", closed=True, commands={"type": "array", "items": TEXT}),
                ),
            ],
            "tool_choice": "auto",
            "max_tokens": 32000,
            "reasoning_effort": "xhigh",
            **WITH_USAGE,
        },
    ),
    "routed": (
        "/v1/chat/completions",
        {
            "messages": [SYSTEM, {"role": "user", "content": MARKED_RESULT * 2}],
            "thinking": {"type": "adaptive"},
            "cache_control": {"type": "ephemeral"},
            **WITH_USAGE,
        },
    ),
}

# SillyTavern's text completions send every slider of every backend, here at its default preset.
TAVERN_STOPS = ["\nUser:", "<|im_end|>"]
TAVERN = {
    "prompt": "User: Hello\nBot:", "max_new_tokens": 250, "max_tokens": 250, "temperature": 0.7, "top_p": 0.5,
    "typical_p": 1, "typical": 1, "sampler_seed": -1, "min_p": 0, "repetition_penalty": 1.2,
    "frequency_penalty": 0, "presence_penalty": 0, "top_k": 40, "skew": 0, "min_tokens": 0,
    "add_bos_token": True, "smoothing_factor": 0, "smoothing_curve": 1, "dry_allowed_length": 2,
    "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": '["\\n", ":"]', "dry_penalty_last_n": 0,
    "max_tokens_second": 0, "stopping_strings": TAVERN_STOPS, "stop": TAVERN_STOPS, "truncation_length": 8192,
    "ban_eos_token": False, "skip_special_tokens": True, "include_reasoning": True, "top_a": 0, "tfs": 1,
    "mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "custom_token_bans": "", "banned_strings": [],
    "api_server": "http://127.0.0.1:8000", "legacy_api": False, "xtc_threshold": 0.1, "xtc_probability": 0,
    "nsigma": 0, "top_n_sigma": 0, "min_keep": 0, "adaptive_target": -0.01, "adaptive_decay": 0.9,
    "rep_pen": 1.2, "rep_pen_range": 0, "repetition_penalty_range": 0, "seed": -1, "guidance_scale": 1,
    "negative_prompt": "", "grammar_string": "", "repeat_penalty": 1.2, "tfs_z": 1, "repeat_last_n": 0,
    "n_predict": 250, "num_predict": 250, "num_ctx": 8192, "mirostat": 0, "ignore_eos": False,
    "rep_pen_slope": 1, "stream": True,
}  # fmt: skip
TAVERN_BACKENDS = {
    "ooba": {
        "min_length": 0, "num_beams": 1, "length_penalty": 1, "early_stopping": False, "epsilon_cutoff": 0,
        "eta_cutoff": 0, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "penalty_alpha": 0,
        "temperature_last": True, "do_sample": True, "logprobs": 10, "n_probs": 10,
        "sampler_priority": ["temperature", "top_k", "top_p", "typical_p", "min_p", "mirostat"],
    },
    "tabby": {"repetition_decay": 0, "temperature_last": True, "speculative_ngram": False, "json_schema": {}},
    "koboldcpp": {"sampler_order": [6, 0, 1, 3, 4, 2, 5], "grammar": "", "trim_stop": True},
    "vllm": {"n": 1, "best_of": 1, "spaces_between_special_tokens": True},
    "aphrodite": {
        "guided_grammar": "", "guided_json": {}, "include_stop_str_in_output": False, "custom_token_bans": [],
    },
    "llamacpp": {
        "samplers": ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"],
        "logit_bias": [], "grammar": "", "cache_prompt": True,
    },
}  # fmt: skip
SILLYTAVERN = {
    **{
        name: (
            "/completion" if name == "llamacpp" else "/v1/completions",
            TAVERN | fields | {"api_type": name},
        )
        for name, fields in TAVERN_BACKENDS.items()
    },
    "chat": (
        "/v1/chat/completions",
        {
            "messages": [SYSTEM, SYSTEM | {"name": "example_user"}, SAID, USER, USER, SYSTEM],
            "temperature": 1,
            "max_tokens": 300,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "top_p": 1,
            "stop": TAVERN_STOPS,
            "logit_bias": {},
            "stream": True,
        },
    ),
}

COMMAND = record(
    "cmd", closed=True, cmd=TEXT, yield_time_ms={"type": "number"}, shell=TEXT | {"enum": ["a", "b"]}
)
EXEC = {
    "type": "function",
    "name": "exec_command",
    "description": "Runs.",
    "strict": False,
    "parameters": COMMAND,
}
GOALS = {
    "type": "namespace",
    "name": "goals",
    "description": "Goals.",
    "tools": [EXEC | {"name": "get_goal"}],
}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": LARK}
CODEX_FIELDS = {
    "stream": True, "tool_choice": "auto", "parallel_tool_calls": True, "store": False,
    "prompt_cache_key": "01", "include": ["reasoning.encrypted_content"],
    "client_metadata": {"thread_id": "01", "turn_id": "02"},
}  # fmt: skip
CODEX_OPENING = [
    said("developer", "You write code.", id="msg_1"),
    said("developer", "<skills>", "<permissions>", id="msg_2"),
    said("user", "<environment>", id="msg_3"),
    said("user", "Hello", id="msg_4"),
]
CODEX_TURN = [
    {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
        "encrypted_content": None,
    },
    {
        "type": "function_call",
        "id": "fc_1",
        "name": "exec_command",
        "arguments": '{"cmd": "ls"}',
        "call_id": "a",
    },
    {"type": "function_call_output", "id": "fco_1", "call_id": "a", "output": "Done"},
    {
        "type": "function_call",
        "status": "completed",
        "name": "get_goal",
        "namespace": "goals",
        "arguments": "{}",
        "call_id": "b",
    },
    {"type": "function_call_output", "id": "fco_2", "call_id": "b", "output": '{"goal":null}'},
]
CODEX = {
    "other models": (
        "/v1/responses",
        {
            "input": [*CODEX_OPENING, *CODEX_TURN],
            "tools": [EXEC, GOALS, {"type": "web_search", "external_web_access": False}],
            "reasoning": {"summary": "auto"},
            **CODEX_FIELDS,
        },
    ),
    "custom tools": (
        "/v1/responses",
        {
            "input": CODEX_OPENING,
            "tools": [EXEC, PATCH, {"type": "tool_search", "execution": "client", "parameters": COMMAND}],
            "reasoning": {"effort": "medium"},
            "text": {"verbosity": "low"},
            **CODEX_FIELDS,
        },
    ),
    "tools as input": (
        "/v1/responses",
        {
            "input": [
                {
                    "type": "additional_tools",
                    "id": "at_1",
                    "role": "developer",
                    "tools": [GOALS | {"tools": [PATCH]}],
                },
                *CODEX_OPENING,
            ],
            "reasoning": {"effort": "low", "context": "all_turns"},
            **CODEX_FIELDS,
        },
    ),
}

TIMEOUT = {"type": "integer", "minimum": -SAFE_INTEGER, "exclusiveMinimum": 0, "maximum": SAFE_INTEGER}
OPENCODE = {
    "title": ("/v1/chat/completions", {"messages": [SYSTEM, USER, USER], "max_tokens": 32000, **WITH_USAGE}),
    "build": (
        "/v1/chat/completions",
        {
            "messages": [SYSTEM, USER, *round_trip("bash", content="", reasoning_content="Hm.")],
            "tools": [
                tool("bash", DRAFT | record("command", command=TEXT, timeout=TIMEOUT)),
                tool("fetch", DRAFT | record(format=TEXT | {"enum": ["text", "html"], "default": "text"})),
            ],
            "tool_choice": "auto",
            "max_tokens": 32000,
            **WITH_USAGE,
        },
    ),
}

APPS = {
    "Open WebUI": OPEN_WEBUI,
    "Continue": CONTINUE,
    "Cline": CLINE,
    "SillyTavern": SILLYTAVERN,
    "Codex": CODEX,
    "OpenCode": OPENCODE,
}
REQUESTS = {f"{app}, {name}": request for app, requests in APPS.items() for name, request in requests.items()}


def text_of(path, response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        return response.json()["choices"][0]["message"]["content"]
    chunks = [chunk for chunk in events(response) if chunk != "[DONE]"]
    if path == "/v1/responses":
        return chunks[-1]["response"]["output"][0]["content"][0]["text"]
    if path == "/completion":
        return "".join(chunk["content"] for chunk in chunks)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


@pytest.mark.parametrize(("path", "body"), REQUESTS.values(), ids=REQUESTS)
def test_it_is_answered(thinking_server, thinking_llm, path, body):
    with saying(thinking_llm, "Yes."):
        response = thinking_server.post(path, model=MODEL, **body)
    assert response.status_code == 200, response.text
    assert text_of(path, response) == "Yes."


def test_sillytaverns_defaults_mean_what_its_sliders_say(served, llm):
    """Its seed of -1 is random, its range of 0 is the whole context, and its temperature comes last."""

    def text(**fields):
        body = TAVERN | TAVERN_BACKENDS["ooba"] | {"temperature": 2, "logit_bias": {"2": -100}} | fields
        return text_of("/v1/completions", served.post("/v1/completions", **body))

    keywords = {
        "temperature": 2,
        "top_p": 0.5,
        "top_k": 40,
        "repetition_penalty": 1.2,
        "temperature_last": True,
    }
    keywords |= {
        "max_tokens": 250,
        "stop": TAVERN_STOPS,
        "logit_bias": {2: -100},
        "skip_special_tokens": True,
    }
    assert text(seed=1) == llm.generate(TAVERN["prompt"], seed=1, **keywords).text
    assert text() != text()
