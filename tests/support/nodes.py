"""The real `llamaserve node` on loopback: a second device on a machine with no GPU."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import llama_cpp
import pytest


@dataclass
class Node:
    address: str
    process: subprocess.Popen


@contextmanager
def node():
    if not llama_cpp.llama_supports_rpc():
        pytest.skip("the engine was built without RPC")
    command = [sys.executable, "-m", "llamaserve", "node", "--port", "0"]
    environment = {"LLAMASERVE_THREADS": "1", **os.environ}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            offer = re.search(r"on (127\.0\.0\.1:\d+)", line)
            assert offer, line
            yield Node(offer[1], process)
        finally:
            process.kill()
