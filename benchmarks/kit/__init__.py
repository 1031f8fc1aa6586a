"""A kit that tries Moorage on an NVIDIA machine with no network. See docs/testing.md."""
