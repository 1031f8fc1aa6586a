"""From a planned layout to weights and a context in memory."""
