"""Each generated kernel as a share of what the machine can do, and beside the engine's."""
