"""Every call into llama.cpp and llguidance."""

from llamaserve.llama.library import load_engine

load_engine()
