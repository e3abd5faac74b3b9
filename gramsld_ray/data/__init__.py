"""Basic types and I/O: `Detections`, images, video and storage."""
