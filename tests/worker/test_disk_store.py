import os
import random
import stat
import struct
import sys

import pytest

from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import Tokens
from llamaserve.worker.disk_store import DiskStore

SNAPSHOT = Snapshot(Tokens([5, 6, 7]), b"state" * 4, {1: b"one", 2: b"second"})


def saved(folder, *snapshots, capacity=10**6, key="model"):
    store = DiskStore(folder, capacity, key)
    for snapshot in snapshots:
        store.put(snapshot)
    store.close()
    return store


def loaded(store):
    snapshots = filter(None, map(store.load, store.near(Tokens())))
    return [(s.tokens, bytes(s.state), {n: bytes(state) for n, state in s.checkpoints.items()}) for s in snapshots]


def test_a_snapshot_survives_a_restart_for_its_own_key_only(tmp_path):
    saved(tmp_path, SNAPSHOT)
    assert loaded(saved(tmp_path, key="other")) == []
    assert loaded(saved(tmp_path)) == [(SNAPSHOT.tokens, SNAPSHOT.state, SNAPSHOT.checkpoints)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_files_are_private(tmp_path):
    saved(tmp_path / "cache", SNAPSHOT)
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


def test_any_cut_or_changed_byte_is_a_miss(tmp_path):
    saved(tmp_path, SNAPSHOT)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert loaded(saved(tmp_path)) == []
            assert not path.exists()


def test_a_longer_conversation_replaces_its_beginning(tmp_path):
    saved(tmp_path, SNAPSHOT, Snapshot(Tokens([5, 6, 7, 8]), b"more", {}))
    assert [entry.tokens.ids for entry in saved(tmp_path).near(Tokens())] == [[5, 6, 7, 8]]


def test_the_oldest_files_of_any_model_make_room(tmp_path):
    saved(tmp_path, Snapshot(Tokens([1]), bytes(600), {}), key="old")
    os.utime(next(tmp_path.iterdir()), (0, 0))
    assert len(loaded(saved(tmp_path, Snapshot(Tokens([2]), bytes(600), {}), capacity=1000))) == 1
    assert loaded(saved(tmp_path, key="old")) == []


def test_a_file_of_an_older_version_is_a_miss_and_is_trimmed_away(tmp_path):
    saved(tmp_path, SNAPSHOT)
    (own,) = tmp_path.iterdir()
    version_1 = struct.pack("<4sIQQQ3i", b"LSKV", 1, 3, 0, 600, 5, 6, 7) + bytes(604)
    for path in (own, tmp_path / "another-key.kv"):
        path.write_bytes(version_1)
        os.utime(path, (0, 0))
    assert loaded(saved(tmp_path)) == []
    saved(tmp_path, Snapshot(Tokens([2]), bytes(600), {}), capacity=1000)
    assert [path.read_bytes() == version_1 for path in tmp_path.iterdir()] == [False]


def test_a_full_disk_leaves_the_old_state(tmp_path, monkeypatch):
    def fills_up(file, snapshot):
        file.write(b"half")
        raise OSError("No space left on device")

    saved(tmp_path, SNAPSHOT)
    before = list(tmp_path.iterdir())
    monkeypatch.setattr("llamaserve.worker.disk_store.write_snapshot", fills_up)
    saved(tmp_path, Snapshot(Tokens([5, 6, 7, 8]), b"more", {}))
    assert list(tmp_path.iterdir()) == before


def test_a_failed_write_is_told(tmp_path):
    failures = []
    store = DiskStore(tmp_path / "gone", 1000, "model", failures.append)
    (tmp_path / "gone").rmdir()
    store.put(SNAPSHOT)
    store.close()
    assert [type(error) for error in failures] == [FileNotFoundError]


def test_a_snapshot_keeps_its_adapters(tmp_path):
    tokens = Tokens([5, 6, 7], adapters=((bytes(32), 0.8),))
    saved(tmp_path, SNAPSHOT, Snapshot(tokens, b"adapted", {}))
    found = {state: each for each, state, _ in loaded(saved(tmp_path))}
    assert found == {b"adapted": tokens, SNAPSHOT.state: SNAPSHOT.tokens}


def test_among_thousands_of_files_a_request_looks_at_a_few_and_finds_the_best(tmp_path):
    chance = random.Random(0)
    kept = [Tokens([chance.choice([1, 2, 300]) for _ in range(20)]) for _ in range(2000)]
    saved(tmp_path, *(Snapshot(tokens, b"state", {}) for tokens in kept))
    store = saved(tmp_path)
    for _ in range(50):
        wanted = Tokens([chance.choice([1, 2, 300]) for _ in range(30)])
        near = [entry.tokens for entry in store.near(wanted)]
        assert len(near) <= 8
        assert max(map(wanted.common_prefix, near)) == max(map(wanted.common_prefix, kept))
