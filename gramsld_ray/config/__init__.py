"""Settings, presets and the detector families' defaults. Nothing here imports torch."""
