"""The server that a chat talks to: the running one, or else a private one."""

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress

from llamaserve.cli.client import Client
from llamaserve.cli.options import report_folder_catalog
from llamaserve.cli.terminal import print_note, progress_bar
from llamaserve.core.errors import UnknownModel
from llamaserve.core.model.overrides import Override
from llamaserve.core.threads import in_daemon_thread
from llamaserve.settings import Settings


def load_model(client: Client, name: str, context: int | None = None) -> None:
    """Has the server load a model, with at least this context if that fits, and shows its progress."""
    body = {"model": name, "stream": False, "options": {"num_ctx": context}}
    loaded = in_daemon_thread(lambda: client.call("/api/generate", body))
    with progress_bar(name) as report:
        while wait([loaded], timeout=0.25).not_done:
            card = client.model(name)
            if card["state"] in ("downloading", "converting", "loading"):
                report(card["state"], card["progress"] or 0)
    loaded.result()


class Connection:
    client: Client
    model: str
    overrides: Sequence[Override]
    _asked_for: str  # a path or a repo, where `model` is the name that it is served under

    def __init__(self, settings: Settings, model: str | None, own_catalog: bool) -> None:
        self._settings = settings
        self._own_catalog = own_catalog  # a running server has another catalog, so it is not used
        self._private = ExitStack()
        self._connect(model, settings.overrides)

    def load(self) -> None:
        load_model(self.client, self.model)

    def switch(self, model: str | None = None, overrides: Sequence[Override] | None = None) -> None:
        """Loads another model, or this one with other settings. If that fails, the chat goes on as it was."""
        before = self._asked_for, self.overrides
        try:
            self._connect(model or self._asked_for, self.overrides if overrides is None else overrides)
            self.load()
        except BaseException:
            if (self._asked_for, self.overrides) != before:
                self._connect(*before)
            raise

    def close(self) -> None:
        self._private.close()

    def _connect(self, model: str | None, overrides: Sequence[Override]) -> None:
        """Uses the running server if it has the model and nothing is overridden, and else starts a private one."""
        shared = Client.from_settings(self._settings)
        is_running = not self._own_catalog and shared.is_server_running()
        if is_running and not overrides:
            with suppress(UnknownModel):
                name = shared.model(model)["id"]
                self.close()
                self.client = shared
                self.model = self._asked_for = name
                self.overrides = overrides
                return
        elif is_running:
            sources = " and ".join(dict.fromkeys(override.source for override in overrides))
            print_note(
                f"A running server keeps its settings, so for {sources} this chat loads its own copy of the model."
            )
        self._start_private_server(model, overrides)

    def _start_private_server(self, model: str | None, overrides: Sequence[Override]) -> None:
        from llamaserve.cli.server import private_server
        from llamaserve.registry.catalog.source import resolve
        from llamaserve.registry.downloads.store import ModelStore

        settings = self._settings.model_copy(update={"overrides": list(overrides)})
        report_folder_catalog(settings)
        name = resolve(model, settings.catalog, ModelStore(settings.cache_dir), overrides).name
        self.close()  # first, since the next model may need this one's memory
        self.model = name
        self._asked_for = model or name
        self.overrides = overrides
        self.client = self._private.enter_context(private_server(settings, self._asked_for))
