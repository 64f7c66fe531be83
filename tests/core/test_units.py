import pytest

from llamaserve.core.units import format_size, parse_count, parse_duration, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "6GiB", 6 * 2**30),
        (parse_size, " 1.5 g ", 3 * 2**29),
        (parse_size, "500MB", 500_000_000),
        (parse_size, "1024", 1024),
        (parse_count, "8K", 8192),
        (parse_count, "1m", 2**20),
        (parse_count, "32,768", 32768),
        (parse_count, "131_072", 131072),
        (parse_count, "1e4", 10_000),
        (parse_duration, "90", 90),
        (parse_duration, "10 min", 600),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "250ms", 0.25),
    ],
)
def test_amounts_are_read_as_meant(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("parse", [parse_size, parse_count, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5", "6 parsecs", "1e999", "9" * 400])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(ValueError, match="expected a"):
        parse(text)


def test_sizes_are_shown_in_the_unit_that_suits():
    assert [format_size(size) for size in (12, 386 * 2**20, 11 * 2**29)] == ["12 B", "386 MiB", "5.5 GiB"]
