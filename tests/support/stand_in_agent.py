"""Stands for a coding agent: finds its settings where the real one does, and then works as the model tells it.

Usage: stand_in_agent.py AGENT [ARGUMENTS]. It prints what it found as JSON, and exits with the status in STATUS.
"""

import json
import os
import subprocess
import sys
import urllib.request
from itertools import pairwise
from pathlib import Path

agent, *arguments = sys.argv[1:]
variables = os.environ


def after(flag):
    return [value for name, value in pairwise(arguments) if name == flag]


def settings():
    """Returns the address, key, model and window."""
    if agent == "claude":
        names = "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_MODEL", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"
        url, key, model, window = map(variables.get, names)
        return f"{url}/v1/messages", key, model, int(window)
    if agent == "codex":
        options = dict(option.split("=", 1) for option in after("-c"))
        url, key = (options[f"model_providers.{options['model_provider']}.{name}"] for name in ("base_url", "env_key"))
        return f"{url}/responses", variables[key], json.loads(options["model"]), int(options["model_context_window"])
    if agent == "opencode":
        config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
        name, model = config["model"].split("/", 1)
        options, limit = config["provider"][name]["options"], config["provider"][name]["models"][model]["limit"]
        return f"{options['baseURL']}/chat/completions", variables[options["apiKey"][5:-1]], model, limit["context"]
    (model,) = after("--model")
    limits = json.loads(Path(after("--model-metadata-file")[0]).read_text())[model]
    url, window = after("--openai-api-base")[0], limits["max_input_tokens"] + limits["max_output_tokens"]
    return f"{url}/chat/completions", variables["AIDER_OPENAI_API_KEY"], model.removeprefix("openai/"), window


def ask(**body):
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, json.dumps(body | {"model": model}).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def use_tool(given):
    """Reads, edits or runs, by the names that any of the agents gives its arguments."""
    values = list(given.values())
    if "command" in given or "cmd" in given:
        return subprocess.check_output(values[0], shell=True, text=True) or "Done."
    path = Path(values[0])
    if len(values) == 3:
        path.write_text(path.read_text().replace(*values[1:]))
    return path.read_text()


def step(history):
    """Asks the model once, and returns what that adds to the history: nothing once it has answered."""
    if agent == "claude":
        content = ask(messages=history, tools=[{"name": name} for name in ("Read", "Edit", "Bash")])["content"]
        calls = [block for block in content if block["type"] == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": use_tool(call["input"])} for call in calls
        ]
        return [{"role": "assistant", "content": content}, {"role": "user", "content": results}] if calls else []
    if agent == "codex":
        (item,) = ask(input=history, tools=[{"type": "function", "name": "exec_command"}])["output"]
        if item["type"] != "function_call":
            return []
        output = use_tool(json.loads(item["arguments"]))
        return [item, {"type": "function_call_output", "call_id": item["call_id"], "output": output}]
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "edit", "bash") if agent != "aider"]
    message = ask(messages=history, tools=tools)["choices"][0]["message"]
    if agent == "aider":
        name, text, _ = message["content"].split("```\n")
        Path(name.strip()).write_text(text)
        subprocess.run([sys.executable, name.strip()], check=True)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": use_tool(json.loads(call["function"]["arguments"]))}
        for call in message.get("tool_calls", ())
    ]
    return [message, *results] if results else []


url, key, model, window = settings()
history = [{"role": "user", "content": arguments[-1]}]
while added := step(history):
    history += added
print(json.dumps({"url": url, "window": window, "arguments": arguments}))
sys.exit(int(variables.get("STATUS", 0)))
