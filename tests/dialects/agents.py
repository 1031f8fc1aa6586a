"""Requests in the shapes that coding agents and frameworks send."""

from tests.dialects.clients import CITY, WEATHER_ANTHROPIC, WEATHER_FLAT, WEATHER_NESTED

_CACHED = {"cache_control": {"type": "ephemeral"}}


def _turn(role, kind, text):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def codex(model):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    return {
        "model": model,
        "instructions": "You are a coding agent.",
        "input": [
            _turn("developer", "input_text", "The sandbox is read-only."),
            _turn("user", "input_text", "Fix the test."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            _turn("assistant", "output_text", "Patching.") | {"phase": "commentary"},
            {
                "type": "custom_tool_call",
                "status": "completed",
                "call_id": "c1",
                "name": "patch",
                "input": "+a",
            },
            {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
        ],
        "tools": [
            WEATHER_FLAT | {"strict": False},
            {"type": "custom", "name": "patch", "description": "Edit files.", "format": grammar},
            {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [WEATHER_FLAT]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "client_metadata": {"installation": "1"},
        "text": {"verbosity": "low"},
    }


def claude_code(model, stamp):
    return {
        "model": model,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"},
            {"type": "text", "text": "You are a coding agent.", **_CACHED},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Is it raining in Oslo?"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "No.", **_CACHED}],
            },
            {"role": "system", "content": "The user is in a hurry."},
            {"role": "user", "content": "So?"},
        ],
        "tools": [
            WEATHER_ANTHROPIC
            | {"input_schema": {"$schema": "http://json-schema.org/draft-07/schema#", **CITY}}
        ],
        "metadata": {"user_id": "1"},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }


def langchain(model):
    return {
        "model": "",
        "name": model,
        "format": "",
        "keep_alive": None,
        "tools": [WEATHER_NESTED],
        "options": dict.fromkeys(["mirostat", "num_ctx", "num_predict", "stop", "tfs_z", "top_k"]),
        "messages": [
            {"role": "user", "content": "Is it raining in Oslo?", "images": []},
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
            },
            {"role": "tool", "content": "No."},
        ],
    }
