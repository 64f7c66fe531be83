"""Loads the model for an agent, and runs the agent or prints its settings."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from urllib.parse import urlsplit

from llamaserve.cli.chat.connection import load_model
from llamaserve.cli.client import Client
from llamaserve.cli.launch import agents
from llamaserve.cli.launch.agents import AGENTS, Agent, Target
from llamaserve.cli.launch.server import agent_server
from llamaserve.cli.terminal import print_note, print_warning
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.settings import Settings

_KEY_PLACEHOLDER = "YOUR_KEY"


def launch_agent(
    name: str, model: str | None, arguments: Sequence[str], settings: Settings, *, own_catalog: bool, only_print: bool
) -> int:
    """Returns the agent's exit status."""
    agent, program = AGENTS[name], shutil.which(name)
    if not program and not only_print:
        raise LlamaserveError(
            f"{agent.title} is not installed, or not on the PATH. To install it: {agent.install_command}"
        )
    with agent_server(settings, model, own_catalog=own_catalog) as (client, model):
        context = _context_for(agent, client, model, may_download=not only_print)
        if only_print:  # these settings are for the server that the user will start
            url, key = Client.from_settings(settings).url, _KEY_PLACEHOLDER if client.key else "none"
        else:
            url, key = client.url, client.key or "none"
        # Another model or window gets other files, since a running agent may read its own again.
        digest = hashlib.sha256(ascii((url, model, context)).encode()).hexdigest()[:8]
        given = agent.settings(Target(url, key, model, context, settings.cache_dir / "launch" / digest))
        for path, text in given.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        if given.note:
            print_note(given.note)
        if only_print:
            print(as_script([name, *given.arguments, *arguments], given))
            return 0
        return _run([str(program), *given.arguments, *arguments], _environment(given, url))


def as_script(command: Sequence[str], given: agents.Settings, powershell: bool = os.name == "nt") -> str:
    """Returns the shell commands that run an agent with these settings. Comments show what its files hold."""
    lines = [f"# {path} holds:\n#   {text}" for path, text in given.files.items()]
    for name, value in given.variables.items():
        if powershell:
            lines.append(f"$env:{name} = {_quote_for_powershell(value)}")
        else:
            lines.append(f"export {name}={shlex.quote(value)}" if value else f"unset {name}")
    quote, next_line = (_quote_for_powershell, " `\n ") if powershell else (shlex.quote, " \\\n ")
    words = (f"{next_line if word.startswith('-') else ''} {quote(word)}" for word in command[1:])
    return "\n".join([*lines, command[0] + "".join(words)])


def _quote_for_powershell(text: str) -> str:
    return "'" + "".join(2 * letter if letter in "'‘’‚‛" else letter for letter in text) + "'"


def _context_for(agent: Agent, client: Client, model: str, *, may_download: bool) -> int:
    """Loads the model with the first of the agent's contexts that fits, and returns the context that it then has."""
    card = client.model(model)
    if card.get("kind", "chat") != "chat":
        raise InvalidRequest(f"'{model}' writes no text, so {agent.title} can't use it. Choose another with --model.")
    if card["state"] == "not_downloaded" and not may_download:
        assumed = int(card.get("context_length", agent.contexts[-1]))
        print_note(f"{model} is not downloaded, so these settings assume a context of {assumed} tokens.")
        return assumed
    context, trained = 0, card["meta"].get("n_ctx_train", agent.contexts[0])
    for wanted in (min(each, trained) for each in agent.contexts):
        if context < wanted:
            load_model(client, model, wanted)
            context = int(client.model(model)["context_length"])
    if context < agent.least_context:
        print_warning(
            f"{model} has a context of {context} tokens, and {agent.title} needs about {agent.least_context}. "
            "Choose a model with a longer one with --model."
        )
    return context


def _environment(given: agents.Settings, url: str) -> dict[str, str]:
    """Returns our own variables with the agent's. No proxy may come between it and the server."""
    host = urlsplit(url).hostname
    exempt = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    variables = {
        **os.environ,
        "NO_PROXY": exempt,
        **({} if os.name == "nt" else {"no_proxy": exempt}),
        **given.variables,
    }
    return {name: value for name, value in variables.items() if value or name not in given.variables}


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    """Runs the agent on our terminal, and returns its status as a shell would. Ctrl-C is the agent's to handle."""
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise LlamaserveError(f"{command[0]} can't be run: {error.strerror}. Install it again.") from None
    before = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    if sys.platform != "win32":
        before[signal.SIGTERM] = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return 128 - status if status < 0 else status
