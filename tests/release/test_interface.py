from tests.release.interface import interface
from tests.release.stored import SAMPLES


def test_no_released_name_has_gone():
    released = (SAMPLES / "interface.txt").read_text().splitlines()
    assert sorted(set(released) - set(interface())) == []
