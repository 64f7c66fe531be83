from pathlib import Path

import pytest

from llamaserve.cli.options import settings_from
from llamaserve.core.errors import InvalidRequest


def test_a_flag_beats_a_variable_and_a_variable_beats_the_default(monkeypatch):
    monkeypatch.setenv("LLAMASERVE_PORT", "1")
    assert (settings_from(port=2).port, settings_from(port=None).port) == (2, 1)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("allow_origin", "https://a.example, https://b.example", ["https://a.example", "https://b.example"]),
        ("allow_host", '["a", "b"]', ["a", "b"]),
        ("allow_host", "[::1]", ["[::1]"]),
        ("disk_cache", "2g", 2**31),
        ("cache_dir", "~/x", Path.home() / "x"),
        ("threads", "", None),
    ],
)
def test_variables_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"LLAMASERVE_{name.upper()}", typed)
    assert getattr(settings_from(), name) == value


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LLAMASERVE_MAX_BODY", "big")
    with pytest.raises(InvalidRequest, match="LLAMASERVE_MAX_BODY: expected a size"):
        settings_from()
