"""Batch inference tasks: each maps a batch of images to table rows."""
