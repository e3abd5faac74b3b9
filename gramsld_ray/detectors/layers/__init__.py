"""Layers, anchor matching and pooling that the families are built from."""
