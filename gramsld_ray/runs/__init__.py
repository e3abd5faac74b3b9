"""The run directory: its steps, its annotation store and its lock."""
