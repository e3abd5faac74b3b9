"""Terminal output: messages, progress bars, stage timings and the heartbeat."""
