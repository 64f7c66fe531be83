import os
import socket

import pytest

from llamaserve.registry.probe import find_devices

WRITTEN_ON_LINUX = {
    "release/test_downloads.py": "its sample is a cache of links, which few Windows users may make",
    "release/test_catalogs.py": "what the release read from its samples is recorded with Linux's paths",
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if os.name == "nt" and (reason := WRITTEN_ON_LINUX.get(f"{item.path.parent.name}/{item.path.name}")):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_configure():
    # The tests start hundreds of processes. With this set, as in many CI images, each would compile the source anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if os.name == "nt":  # Anthropic's client sets these where it finds them, and Wine refuses them
        for option in {"TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_KEEPIDLE"} & vars(socket).keys():
            delattr(socket, option)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_devices():
        give_up = pytest.fail if os.environ.get("TESTS_NEED_GPU") else pytest.skip
        give_up("the engine sees no GPU; `make test-vulkan` gives it one")


@pytest.fixture(scope="session")
def anyio_backend():
    """Tests marked `anyio` run on asyncio, as the server does."""
    return "asyncio"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test reads or changes the user's own models."""
    monkeypatch.setenv("LLAMASERVE_CACHE_DIR", str(tmp_path / "cache"))
