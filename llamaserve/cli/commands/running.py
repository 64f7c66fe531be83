"""Commands about the models that a running server holds."""

from datetime import UTC, datetime
from typing import Any

from llamaserve.cli.client import Client
from llamaserve.cli.options import HostOption, ModelArgument, PortOption, settings_from
from llamaserve.cli.terminal import console, print_table
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size


def ps(host: HostOption = None, port: PortOption = None) -> None:
    """List the loaded models."""
    rows = [
        [each["name"], format_size(each["size"]), _placement(each), str(each["context_length"]), _time_left(each)]
        for each in _connect(host, port).call("/api/ps")["models"]
    ]
    print_table(["NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], rows)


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
    return f"{seconds / 60:.0f} min from now" if seconds >= 90 else f"{max(0, seconds):.0f} s from now"
