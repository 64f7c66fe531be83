import pytest

from llamaserve.core.wire import frame, take_messages

MESSAGES = ["a" * 300, [1, 2], b""]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_messages_come_out_whole_however_the_bytes_arrive(size):
    data, unread, taken = b"".join(map(frame, MESSAGES)), bytearray(), []
    for start in range(0, len(data), size):
        unread += data[start : start + size]
        taken += take_messages(unread)
    assert (taken, unread) == (MESSAGES, b"")
