from contextlib import asynccontextmanager

import pytest

from llamaserve.service.service import Service
from llamaserve.settings import Settings
from tests.support.server import write_catalog


@pytest.fixture
def service_of(tmp_path):
    @asynccontextmanager
    async def service_of(**models):
        settings = Settings(catalog=write_catalog(tmp_path, models), cache_dir=tmp_path / "cache", threads=1)
        async with Service(settings) as service:
            yield service

    return service_of
