"""Sets llamaserve up in this folder if need be, then serves. Arguments go to `llamaserve serve`."""

import os
import signal
import subprocess
import sys

from scripts.set_up import PYTHON, set_up

if __name__ == "__main__":
    try:
        set_up(compile_first=False)
    except KeyboardInterrupt:
        sys.exit(130)
    command = [str(PYTHON), "-P", "-m", "llamaserve", "serve", *sys.argv[1:]]
    if os.name != "nt":
        os.execv(PYTHON, command)
    # Windows can't replace a process. Ctrl-C reaches the server too, and this waits for it to finish its replies.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))
