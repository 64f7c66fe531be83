import subprocess
import sys

import pytest

from tests.support.checkpoints import llama_repo

QUANTIZE_WITHOUT_ROOM = """
import resource, sys
from pathlib import Path
from llamaserve.llama.quantize import quantize
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
quantize(Path(sys.argv[1]), Path(sys.argv[2]), "Q8_0", lambda _: None)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_write_that_fails_part_way_is_an_error(tmp_path):
    command = [sys.executable, "-c", QUANTIZE_WITHOUT_ROOM, llama_repo().convert(tmp_path), tmp_path / "out"]
    failed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "ModelUnavailable: Can't write the Q8_0 model" in failed.stderr
