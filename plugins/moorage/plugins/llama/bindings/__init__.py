"""Thin layers over the C and C++ interfaces of llama.cpp and ggml."""
