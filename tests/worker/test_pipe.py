from llamaserve.core.events import Usage
from llamaserve.core.jobs import Finish, Output
from llamaserve.worker.pipe import OutputBatcher


def test_quick_steps_travel_together_and_an_end_goes_at_once():
    sent, now = [], 0.0
    batcher = OutputBatcher(lambda outputs: sent.append("".join(output.text for output in outputs)), lambda: now)
    for index, text in enumerate("abcde"):
        now = index * 0.02
        batcher.add([Output(1, text)])
    batcher.add([Output(1, "f", finish=Finish("end_token", Usage()))])
    assert sent == ["a", "bcd", "ef"]
