"""What a model would take on each device, and what it does take."""
