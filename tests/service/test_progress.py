import logging

from llamaserve.core.events import TokenProgress, Usage
from llamaserve.core.jobs import Output
from llamaserve.service.progress import RequestProgress


def test_a_long_prefill_logs_its_progress_and_the_time_left_at_its_latest_speed(caplog):
    caplog.set_level(logging.INFO)
    now, read = 0, 1000
    progress = RequestProgress("m", lambda: now)
    assert (progress.state, progress.seconds_left) == ("waiting", None)
    for seconds in [0, *[1] * 9, *[2] * 10]:
        now += seconds
        progress.record(Output(0, progress=TokenProgress(0, Usage(20_500, 1000), read)))
        read += 500
    assert (progress.state, progress.read_tokens, progress.seconds_left) == ("reading", 10_500, 40)
    assert caplog.messages == [
        "m: read 6000 of 20500 prompt tokens (1000 cached), about 33 s left",
        "m: read 8500 of 20500 prompt tokens (1000 cached), about 45 s left",
    ]
    progress.record(Output(0, "Hi", reply_tokens=3))
    assert (progress.state, progress.reply_tokens, progress.seconds_left) == ("writing", 3, None)
