"""Reads the documents that users attach: text, PDF, Word and Excel.

`reader.py` is the way in. Each error's message starts with a verb, so that the caller can put the file's name first.
"""
