"""Every call into llama.cpp and llguidance."""
