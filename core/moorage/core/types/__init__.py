"""The values and interfaces that cross a hook or a process boundary."""
