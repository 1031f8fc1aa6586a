"""Moorage beside llama-server and Ollama: the same GGUF, threads and context, through HTTP."""
