"""The server that an agent talks to: the running one, or else one that lives as long as this command."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llamaserve.cli.client import Client
from llamaserve.cli.options import report_folder_catalog
from llamaserve.cli.terminal import print_note
from llamaserve.core.errors import UnknownModel
from llamaserve.settings import Settings


@contextmanager
def agent_server(settings: Settings, model: str | None, *, own_catalog: bool) -> Iterator[tuple[Client, str]]:
    """Yields a server that has the model, and the model's name there. A running server can't have `own_catalog`."""
    client = Client.from_settings(settings)
    with ExitStack() as stack:
        name = _name_on(client, model) if not own_catalog and client.is_server_running() else None
        if not name:
            client, name = stack.enter_context(_own_server(settings, model))
        users = _users_folder(settings, client)
        users.mkdir(parents=True, exist_ok=True)
        stack.callback((users / f"{os.getpid()}.lock").unlink, missing_ok=True)
        stack.enter_context(FileLock(users / f"{os.getpid()}.lock"))
        yield client, name


def _name_on(client: Client, model: str | None) -> str | None:
    try:
        return str(client.model(model)["id"])
    except UnknownModel:  # it may be a path or a repo, which a server of our own can take
        return None


@contextmanager
def _own_server(settings: Settings, model: str | None) -> Iterator[tuple[Client, str]]:
    """Serves at the usual address if that is free, so that `ps` and further agents find it."""
    from llamaserve.cli.server import background_server
    from llamaserve.install.kernels import set_up_kernels
    from llamaserve.registry.catalog.source import CatalogSource, resolve
    from llamaserve.registry.downloads.store import ModelStore

    report_folder_catalog(settings)
    store = ModelStore(settings.cache_dir)
    name = resolve(model, settings.catalog, store, settings.overrides).name
    # A server loads an extra model at once, before it is told the agent's context.
    is_listed = model in CatalogSource(settings.catalog, store).current().models
    set_up_kernels(print_note)
    log = settings.cache_dir / "launch.log"
    with background_server(settings, None if is_listed else model, log) as client:
        print_note(f"Started a server at {client.url}, which stops with this command. Its log is {log}")
        yield client, name
        _wait_for_other_agents(_users_folder(settings, client))


def _users_folder(settings: Settings, client: Client) -> Path:
    """Returns the folder in which each `launch` that uses a server holds a lock."""
    return settings.cache_dir / "launch" / f"port-{client.url.rpartition(':')[2]}"


def _wait_for_other_agents(users: Path) -> None:
    if _is_in_use(users):
        print_note("Another agent uses this server, so it stays until that one ends. Ctrl-C stops it now.")
        with suppress(KeyboardInterrupt):
            while _is_in_use(users):
                time.sleep(1)


def _is_in_use(users: Path) -> bool:
    try:
        for path in users.glob("*.lock"):
            with FileLock(path, blocking=False):
                pass
            path.unlink(missing_ok=True)  # its command was killed
    except Timeout:
        return True
    return False
