import gzip
import json

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve import Settings
from llamaserve.api.http.reading import parse_json
from llamaserve.core.errors import InvalidRequest, LimitExceeded

BODY = b'{"content": "abc"}'
TEXTS = st.text('"\\[]{},a')
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES)
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value):
    body = {"value": [value]}
    raw = json.dumps(body).encode()
    assert parse_json(raw, Settings(max_nesting=depth(body))) == body
    with pytest.raises(LimitExceeded, match="max_nesting"):
        parse_json(raw, Settings(max_nesting=depth(body) - 1))


@pytest.mark.parametrize(
    ("start", "repeated", "limit"),
    [
        (b"", b"[", "max_nesting"),
        (b"[", b"{},", "max_objects"),
        (b"[", b"1,", "max_values"),
        (b"[", b'"[",', "max_values"),
    ],
)
def test_a_costly_shape_is_refused_before_it_is_parsed(start, repeated, limit):
    with pytest.raises(LimitExceeded, match=limit):
        parse_json(start + repeated * 2_100_000, Settings())


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"[]",
        b"{",
        b'{"a": NaN}',
        b'{"a": -Infinity}',
        b'{"a": 1e999}',
        b'{"a": "\xff"}',
        b'{"a": %s}' % (b"9" * 5000),
    ],
    ids=range(8),
)
def test_what_is_not_a_json_object_is_refused(raw):
    with pytest.raises(InvalidRequest, match="JSON"):
        parse_json(raw, Settings())


@pytest.mark.parametrize(
    ("encoding", "raw", "status"),
    [
        ("identity", b"\xef\xbb\xbf" + BODY, 200),
        ("gzip", gzip.compress(BODY), 200),
        ("zstd", zstandard.compress(BODY), 200),
        ("gzip", BODY, 400),
        ("gzip", gzip.compress(BODY)[:-9], 400),
        ("zstd", BODY, 400),
        ("br", BODY, 415),
    ],
    ids=range(7),
)
def test_encodings(http, encoding, raw, status):
    assert http.post("/tokenize", content=raw, headers={"content-encoding": encoding}).status_code == status


def test_a_large_body_is_refused_however_it_comes(http):
    large = b" " * (Settings().max_body + 1)
    for response in (
        http.post("/tokenize", content=large),
        http.post("/tokenize", content=iter([large])),
        http.post("/tokenize", content=gzip.compress(large, 1), headers={"content-encoding": "gzip"}),
        http.post("/tokenize", content=zstandard.compress(large), headers={"content-encoding": "zstd"}),
    ):
        assert response.status_code == 413
        assert "max_body" in response.json()["error"]["message"]
