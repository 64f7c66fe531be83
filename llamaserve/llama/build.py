"""What the installed engine was built with."""

import re

import llama_cpp

from llamaserve.core.machine.engine import Build
from llamaserve.llama.log import start_engine


def describe_build() -> Build:
    start_engine()
    features = re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode())
    return Build(llama_cpp.__version__, tuple(features), llama_cpp.llama_supports_rpc())
