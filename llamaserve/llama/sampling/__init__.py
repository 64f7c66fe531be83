"""Chooses the next token: bias, grammar masks and llama.cpp's samplers."""
