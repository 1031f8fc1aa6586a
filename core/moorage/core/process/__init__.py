"""Child processes. Whatever touches a driver or an engine runs in one, so its crash is only a result."""
