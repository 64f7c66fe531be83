"""The coding agents that `launch` knows, and the settings with which each uses a local model.

Settings go in variables, arguments and files of our own, so an agent's own configuration is never touched.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

# These were chosen by hand.
_MOST_REPLY_TOKENS = 8192
_PATIENCE_SECONDS = 7200  # a CPU may take this long over a prompt and a reply
# Claude Code compacts when a conversation comes within its reply limit and 13,000 tokens of the window. Its full prompt
# has about 12,000 tokens, and its bare one about 1,200.
_CLAUDE_FULL_CONTEXT = 49152
_CLAUDE_COMPACTING_CONTEXT = 24576


@dataclass(frozen=True)
class Target:
    """The server and the model that an agent is to use."""

    url: str  # without /v1
    key: str
    model: str
    context: int
    folder: Path  # for the files that an agent is given

    @property
    def reply_tokens(self) -> int:
        return min(self.context // 8, _MOST_REPLY_TOKENS)


@dataclass(frozen=True)
class Settings:
    variables: Mapping[str, str] = field(default_factory=dict)  # an empty one is unset
    arguments: tuple[str, ...] = ()
    files: Mapping[Path, str] = field(default_factory=dict)
    note: str = ""  # for the user


@dataclass(frozen=True)
class Agent:
    title: str
    install_command: str
    contexts: tuple[int, ...]  # to ask for, until one fits
    least_context: int  # below which its own prompt leaves little room for work
    settings: Callable[[Target], Settings]


def _claude(target: Target) -> Settings:
    models = ["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    models += [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")]
    switches = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "CLAUDE_CODE_DISABLE_TERMINAL_TITLE"]
    switches += ["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"]
    if target.context < _CLAUDE_COMPACTING_CONTEXT:  # it would compact at every turn
        switches.append("DISABLE_AUTO_COMPACT")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(models, target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        **dict.fromkeys(["CLAUDE_STREAM_IDLE_TIMEOUT_MS", "API_TIMEOUT_MS"], str(1000 * _PATIENCE_SECONDS)),
        **dict.fromkeys(switches, "1"),
    }
    # The user's own settings file can name another provider, and wins over variables. A file in a flag wins over that.
    providers = {f"CLAUDE_CODE_USE_{name}": "0" for name in ("BEDROCK", "VERTEX", "FOUNDRY")}
    overrides = {"env": {"ANTHROPIC_BASE_URL": target.url, "ANTHROPIC_MODEL": target.model} | providers}
    file = target.folder / "claude-settings.json"
    is_bare = target.context < _CLAUDE_FULL_CONTEXT
    note = (
        f"The context of {target.context} tokens is too small for the full Claude Code, which needs "
        f"{_CLAUDE_FULL_CONTEXT}. It runs with --bare: three tools, and no CLAUDE.md, hooks or plugins."
    )
    return Settings(
        variables | {"ANTHROPIC_AUTH_TOKEN": target.key, "ANTHROPIC_API_KEY": ""},
        ("--settings", str(file), *(["--bare"] if is_bare else [])),
        {file: json.dumps(overrides | {"permissions": {"deny": ["WebSearch"]}})},
        note if is_bare else "",
    )


def _codex(target: Target) -> Settings:
    options = {
        "model": json.dumps(target.model),  # in quotes, or TOML would read a name such as 1.5 as a number
        "model_provider": "llamaserve",
        "model_providers.llamaserve.name": "llamaserve",
        "model_providers.llamaserve.base_url": f"{target.url}/v1",
        "model_providers.llamaserve.env_key": "CODEX_LLAMASERVE_KEY",
        "model_providers.llamaserve.stream_idle_timeout_ms": 1000 * _PATIENCE_SECONDS,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply_tokens,  # it sends no reply limit
        "web_search": "disabled",
        **dict.fromkeys(["features.multi_agent", "features.goals"], "false"),  # a third of its prompt
        **dict.fromkeys(["check_for_update_on_startup", "analytics.enabled", "feedback.enabled"], "false"),
    }
    arguments = (argument for key, value in options.items() for argument in ("-c", f"{key}={value}"))
    return Settings({"CODEX_LLAMASERVE_KEY": target.key}, tuple(arguments))


def _opencode(target: Target) -> Settings:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:OPENCODE_LLAMASERVE_KEY}", "timeout": False},
        "models": {target.model: {"limit": {"context": target.context, "output": target.reply_tokens}}},
    }
    config = {
        **dict.fromkeys(["model", "small_model"], f"llamaserve/{target.model}"),
        "autoupdate": False,
        "share": "disabled",
        "agent": {"title": {"disable": True}},
        "provider": {"llamaserve": provider},
    }
    switches = (
        f"OPENCODE_DISABLE_{name}" for name in ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    )
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_LLAMASERVE_KEY": target.key}
    return Settings(variables | dict.fromkeys(switches, "1"))


def _aider(target: Target) -> Settings:
    model = f"openai/{target.model}"
    metadata, parameters = target.folder / "aider-metadata.json", target.folder / "aider-settings.json"
    limits = {"max_input_tokens": target.context - target.reply_tokens, "max_output_tokens": target.reply_tokens}
    arguments = [argument for role in ("--model", "--weak-model", "--editor-model") for argument in (role, model)]
    arguments += ["--openai-api-base", f"{target.url}/v1", "--timeout", str(_PATIENCE_SECONDS)]
    arguments += ["--model-metadata-file", str(metadata), "--model-settings-file", str(parameters)]
    arguments += ["--no-show-model-warnings", "--no-show-release-notes", "--no-analytics", "--no-check-update"]
    return Settings(
        {"AIDER_OPENAI_API_KEY": target.key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        tuple(arguments),
        {
            metadata: json.dumps({model: limits | {"litellm_provider": "openai", "mode": "chat"}}),
            parameters: json.dumps([{"name": model, "extra_params": {"max_tokens": target.reply_tokens}}]),
        },
    )


# By the name of each one's program.
AGENTS = {
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", (65536, 49152, 32768), 8192, _claude),
    "codex": Agent("Codex", "npm install -g @openai/codex", (32768,), 16384, _codex),
    "opencode": Agent("opencode", "npm install -g opencode-ai", (32768,), 16384, _opencode),
    "aider": Agent("aider", "python -m pip install aider-install && aider-install", (32768,), 4096, _aider),
}
