"""Commands about the models that a running server holds."""

from datetime import UTC, datetime
from typing import Any

from llamaserve.cli.client import Client
from llamaserve.cli.options import HostOption, ModelArgument, PortOption, settings_from
from llamaserve.cli.terminal import console, print_table
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.text import one_line
from llamaserve.core.units import format_duration, format_size


def ps(host: HostOption = None, port: PortOption = None) -> None:
    """List the loaded models, and their running requests."""
    models = _connect(host, port).call("/api/ps")["models"]
    rows = [
        [each["name"], format_size(each["size"]), _placement(each), str(each["context_length"]), _time_left(each)]
        for each in models
    ]
    print_table(["NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], rows)
    requests = [
        [model["name"], format_duration(request["seconds"]), _activity(request)]
        for model in models
        for request in model["running"]
    ]
    if requests:
        console.print()
        print_table(["REQUEST TO", "FOR", "DOING"], requests)


def stop(model: ModelArgument, host: HostOption = None, port: PortOption = None) -> None:
    """Unload a model, or stop its download. Its running replies finish first."""
    client = _connect(host, port)
    before = client.model(model)
    name = before["id"]
    if before["state"] in ("on_disk", "not_downloaded"):
        console.print(one_line(f"{name} is not loaded."))
        return
    client.call("/api/generate", {"model": name, "keep_alive": 0, "stream": False})
    if before["state"] in ("downloading", "converting"):
        console.print(one_line(f"Stopped the download of {name}."))
        return
    gone = client.model(name)["state"] in ("on_disk", "not_downloaded")
    console.print(one_line(f"Unloaded {name}." if gone else f"{name} unloads when its running replies have finished."))


def _connect(host: str | None, port: int | None) -> Client:
    client = Client.from_settings(settings_from(host=host, port=port))
    if not client.is_server_running():
        raise LlamaserveError(
            f"No llamaserve is running at {client.url}. Start it with `llamaserve serve`, or give --port."
        )
    return client


def _placement(model: Any) -> str:
    gpu = round(100 * model["size_vram"] / max(1, model["size"]))
    return {0: "100% CPU", 100: "100% GPU"}.get(gpu, f"{100 - gpu}% CPU, {gpu}% GPU")


def _time_left(model: Any) -> str:
    seconds = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    if seconds > 365 * 86400:  # Ollama's way to say never
        return "its memory is needed"
    return f"{format_duration(seconds)} from now"


def _activity(request: Any) -> str:
    if request["state"] == "waiting":
        return "waiting"
    if request["state"] == "writing":
        return f"writing, {request['reply_tokens']} tokens after a prompt of {request['prompt_tokens']}"
    left = "" if request["seconds_left"] is None else f", about {format_duration(request['seconds_left'])} left"
    return "reading, {read_tokens} of {prompt_tokens} tokens ({cached_tokens} cached)".format_map(request) + left
