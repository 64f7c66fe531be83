import json

import pytest

from tests.release.stored import SAMPLES, read_catalog, write_catalog_files

RELEASED = json.loads((SAMPLES / "catalogs.json").read_bytes())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogs")
    return folder, write_catalog_files(folder)


@pytest.mark.parametrize("name", RELEASED)
def test_a_catalog_reads_as_it_did(name, home, monkeypatch):
    folder, variables = home
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert read_catalog(SAMPLES / "catalogs" / name, folder) == RELEASED[name]
