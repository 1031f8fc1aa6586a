"""How long each feature takes through each interface, beside llama-server and Ollama."""
