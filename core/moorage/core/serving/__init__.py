"""Everything between a dialect and a model: finding it, loading it, and serving a request on it."""
