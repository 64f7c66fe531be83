"""The process that holds one model. `core.wire` has its protocol."""

import os

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.wire import Answer
from llamaserve.worker.pipe import Pipe, exit_process


def main() -> None:
    pipe = Pipe()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's own threads would only spin beside the engine's
    from llamaserve.worker.serving import Worker  # only now, since loading the engine may print

    config = pipe.receive()
    try:
        worker = Worker(pipe, config)
    except LlamaserveError as error:
        pipe.send(Answer(config.id, error))
        exit_process()
    else:
        worker.run()


if __name__ == "__main__":
    main()
