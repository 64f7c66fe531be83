"""The service's own process: the server, with the kept variables and with everything written to the log file."""

import logging
import os
import signal
import sys
import time

from filelock import Timeout

from llamaserve.cli.logs import log_to_file
from llamaserve.cli.options import settings_from
from llamaserve.cli.service.state import ServiceFiles
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.threads import in_daemon_thread

log = logging.getLogger(__name__)

_LOCK_SECONDS = 2  # `status` holds the lock for a moment, to see whether it is free


def run_service(files: ServiceFiles) -> None:
    files.folder.mkdir(parents=True, exist_ok=True)
    try:
        with files.lock(_LOCK_SECONDS):
            _serve(files)
    except Timeout:
        raise LlamaserveError("The service is running already.") from None


def _serve(files: ServiceFiles) -> None:
    os.chdir(files.folder)
    files.stop_request.unlink(missing_ok=True)
    if sys.platform == "win32":
        in_daemon_thread(lambda: _stop_on_request(files))
    files.use_variables()
    log_to_file(files.log, "info")
    try:
        from llamaserve.cli.server import run_server  # only now, since the Hub's client reads its variables on import

        run_server(settings_from())
    except Exception as error:
        log.error("The service stopped. %s", error, exc_info=not isinstance(error, LlamaserveError))
        raise
    log.info("The service stopped, as it was asked to.")


def _stop_on_request(files: ServiceFiles) -> None:
    while not files.stop_request.exists():
        time.sleep(0.5)
    signal.raise_signal(signal.SIGTERM)
