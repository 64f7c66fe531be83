"""The last step of a clone's set-up, which `scripts/set_up.py` runs once the libraries are there."""

import io
import sys

from pydantic import ValidationError

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.text import printable
from llamaserve.install.installer import Installer
from llamaserve.install.kernels import set_up_kernels
from llamaserve.install.on_path import how_to_get_on_path
from llamaserve.settings import Settings


def _say(message: str) -> None:
    print(printable(message))


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        Installer(Settings().cache_dir, _say).set_up(compile_first="--compile" in sys.argv)
        set_up_kernels(_say)
        if "--new" in sys.argv and (advice := how_to_get_on_path()):
            _say(advice)
    except LlamaserveError as error:
        sys.exit(printable(error.message))
    except ValidationError as error:
        sys.exit(f"A LLAMASERVE_ variable has a wrong value: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
