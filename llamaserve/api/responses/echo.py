"""The parts of the request that a response repeats, with every field that the Open Responses schema requires."""

from llamaserve.api.encoding import Json
from llamaserve.api.responses.body import AllowedTools, NamedTool, ResponsesBody
from llamaserve.core.sampling import Sampling

_EFFORTS = ("none", "low", "medium", "high", "xhigh")  # that the schema has


def echo(body: ResponsesBody) -> Json:
    given = body.given
    effort = body.reasoning_effort or body.reasoning.effort
    return {
        **{name: given.get(name) for name in ("instructions", "safety_identifier", "prompt_cache_key")},
        **sampling_fields(body),
        "previous_response_id": body.previous_response_id or None,
        "tools": [_tool(tool) for tool in given.get("tools") or ()],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tool_calls": body.max_tool_calls,
        "max_output_tokens": body.max_tokens if body.max_tokens >= 0 else None,
        "reasoning": {"effort": effort if effort in _EFFORTS else None, "summary": None},
        "text": {"format": _format(body)},
        "truncation": body.truncation or "disabled",
        "store": body.store,
        "metadata": body.metadata,
        "top_logprobs": 0,
        "background": False,
        "service_tier": "default",
    }


def sampling_fields(sampling: Sampling) -> Json:
    return {name: getattr(sampling, name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")}


def _tool(tool: Json) -> Json:
    if (tool.get("type") or "function") != "function":
        return tool
    return {"description": None, "parameters": None, **tool, "type": "function", "strict": bool(tool.get("strict"))}


def _tool_choice(choice: str | NamedTool | AllowedTools) -> str | Json:
    if isinstance(choice, AllowedTools):
        return {"type": "allowed_tools", "mode": choice.mode, "tools": [*map(_tool_choice, choice.tools)]}
    return choice if isinstance(choice, str) else {"type": "function", **choice.model_dump(exclude_unset=True)}


def _format(body: ResponsesBody) -> Json:
    format, extra = body.text.format, body.text.format.model_extra or {}
    if format.type != "json_schema":
        return {"type": format.type}
    named = {"name": extra.get("name", "response"), "description": extra.get("description")}
    return {"type": format.type, **named, "schema": None, "strict": bool(extra.get("strict"))}
