"""Sends one request the whole way, to a tiny model in a real worker."""

import asyncio
import tempfile
from collections.abc import Iterator
from pathlib import Path

from llamaserve.cli.checks.finding import Finding
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine.engine import install_command
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.registry.tiny_model import write_tiny_model
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings

_TOKENS = 8
_MOST_SECONDS = 240  # longer than the limits of the steps, whose errors say more


def check_worker(settings: Settings) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        write_tiny_model(folder / "tiny.gguf")
        (folder / "models.yaml").write_text("models: {tiny: {path: tiny.gguf}}", encoding="utf-8")
        own = {"catalog": folder / "models.yaml", "cache_dir": folder, "models": [], "disk_cache": 0}
        try:
            yield asyncio.run(asyncio.wait_for(_ask(settings.model_copy(update=own)), _MOST_SECONDS))
        except LlamaserveError as error:
            yield Finding("fault", "does not run", error.message)
        except TimeoutError:
            message = f"A tiny model timed out: it gave no reply in {_MOST_SECONDS} s. Try another engine: "
            yield Finding("fault", "does not run", message + install_command("cpu"))


async def _ask(settings: Settings) -> Finding:
    request = ChatRequest(model="tiny", messages=(Message("user", "Hello"),), max_tokens=_TOKENS, ignore_eos=True)
    async with Service(settings) as service:
        finished = (await fold(service.generate(request))).choices[0].finished
        assert finished
        place = "GPU" if (await service.model("tiny")).device_bytes else "CPU"
    return Finding("ok", "worker", f"a tiny model wrote {finished.usage.completion_tokens} tokens on the {place}")
