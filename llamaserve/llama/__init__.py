"""Every call into llama.cpp and llguidance."""

from llamaserve.llama.import_engine import import_engine

import_engine()
