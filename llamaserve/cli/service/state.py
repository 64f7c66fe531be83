"""The service's files: the variables that it was installed with, its log, and the lock that shows it running."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import platformdirs
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.files import atomic_write
from llamaserve.registry.catalog.places import users_catalog
from llamaserve.registry.child import child_command

NAME = "llamaserve"  # by which the system knows the service
# A program that starts at login gets none of the terminal's variables. These say where models are and how they run.
_KEPT = re.compile(
    r"(LLAMASERVE|HF|XDG|GGML|CUDA|HIP|HSA|VK|SSL_CERT)_(?!SESSION|RUNTIME).*|LLAMA_CPP_LIB_PATH|OLLAMA_MODELS"
    r"|(HTTPS?|ALL|NO)_PROXY",
    re.IGNORECASE,
)
_PATHS = "LLAMASERVE_CATALOG", "LLAMASERVE_CACHE_DIR", "HF_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"


class _Saved(BaseModel):
    version: Literal[1] = 1
    variables: dict[str, str]


@dataclass(frozen=True)
class ServiceFiles:
    folder: Path  # that of the user's own catalog. It is the server's current folder, so no other catalog is found.

    @classmethod
    def of_user(cls) -> Self:
        return cls(users_catalog().parent)

    @property
    def server_command(self) -> list[str]:
        return [*child_command("llamaserve"), "service", "run", str(self.folder)]

    @property
    def log(self) -> Path:
        return platformdirs.user_log_path(NAME) / "service.log"

    @property
    def stop_request(self) -> Path:
        """The file that asks the server to stop, on Windows, which has no signal for that."""
        return self.folder / "service.stop"

    @property
    def variables(self) -> Path:
        return self.folder / "service.json"

    def lock(self, timeout: float = 0) -> FileLock:
        """Returns the lock that the server holds while it runs."""
        return FileLock(self.folder / "service.lock", timeout=timeout)

    def is_running(self) -> bool:
        try:
            with self.lock():
                return False
        except Timeout:
            return True

    def save_variables(self) -> list[str]:
        """Keeps this terminal's variables for the server, and returns their names. They may hold keys."""
        kept = {name: value for name, value in sorted(os.environ.items()) if _KEPT.fullmatch(name) and value}
        kept |= {name: str(Path(kept[name]).expanduser().absolute()) for name in _PATHS if name in kept}
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.variables, mode=0o600) as file:
            file.write(_Saved(variables=kept).model_dump_json(indent=2).encode())
        return list(kept)

    def use_variables(self) -> None:
        """Makes this process's variables those that were kept, if any were."""
        if not self.variables.exists():
            return
        try:
            saved = _Saved.model_validate_json(self.variables.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError):
            raise LlamaserveError(f"{self.variables} can't be read. Run `llamaserve service install` again.") from None
        for name in [name for name in os.environ if name.upper().startswith("LLAMASERVE_")]:
            del os.environ[name]
        os.environ.update(saved.variables)
