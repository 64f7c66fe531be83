"""Runs one function for the front, then exits. `registry.child` is the other end."""

import pkgutil
import threading

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.wire import Answer, Progress
from llamaserve.worker.pipe import Pipe, exit_process


def main() -> None:
    pipe = Pipe()
    target, arguments, wants_progress = pipe.receive()
    # Nothing more is sent, so this returns only by ending the process when the front has gone.
    threading.Thread(target=pipe.receive, daemon=True).start()
    keywords = {"on_progress": lambda fraction: pipe.send(Progress(fraction))} if wants_progress else {}
    try:
        pipe.send(Answer(0, pkgutil.resolve_name(target)(*arguments, **keywords)))
    except LlamaserveError as error:
        pipe.send(Answer(0, error))
    exit_process()


if __name__ == "__main__":
    main()
