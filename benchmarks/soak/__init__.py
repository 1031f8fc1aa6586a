"""Many clients, three models and every dialect, while runners are killed and the config changes."""
