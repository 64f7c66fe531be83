import stat
import sys
import threading

import pytest

from llamaserve.core.files import ModelFiles, atomic_write


def test_a_change_to_any_part_is_a_change_to_the_model(tmp_path):
    parts = [tmp_path / f"m-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    for part in parts:
        part.write_bytes(b"GGUF")
    for part in parts:
        files = ModelFiles.of(parts[0])
        assert files.weights == tuple(parts) and files == ModelFiles.of(files.path)
        part.write_bytes(b"GGUF!")
        assert files != ModelFiles.of(files.path)
    assert ModelFiles.of(parts[0]).size == 15


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "list.json").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError("full")
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def test_a_write_outlasts_a_reader_of_the_old_file(tmp_path):
    (path := tmp_path / "list.json").write_bytes(b"old")
    with path.open("rb") as reader, atomic_write(path) as file:
        file.write(b"new")
        (finishing := threading.Timer(0.1, reader.close)).start()
    finishing.join()
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_a_file_gets_the_usual_permissions_unless_it_is_private(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_write(tmp_path / "shared"), atomic_write(tmp_path / "private", 0o600):
        pass
    usual, shared, private = (stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("usual", "shared", "private"))
    assert (shared, private) == (usual, 0o600)
