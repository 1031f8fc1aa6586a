"""Right answers, beside llama-server and Ollama."""
