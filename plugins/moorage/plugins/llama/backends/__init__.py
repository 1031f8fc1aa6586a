"""A plugin for each kind of device that llama.cpp can drive, and the installing of backends."""
