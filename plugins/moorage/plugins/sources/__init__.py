"""Where models come from. `library`, `huggingface` and `registry` are plugins; they share the rest."""
