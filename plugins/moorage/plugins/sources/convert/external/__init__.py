"""Imports by the engine's own converter, for all that the built-in one does not know. No name here is public.

It runs from the engine's verified source, with packages of its own, and is shown a model's data files only.
"""
