"""Translates the layouts that only Ollama's engine loads into llama.cpp's.

A family's function edits a description of the file, in `editor.py`, and reads no weights. `writer.py` then
writes what has been described.
"""
