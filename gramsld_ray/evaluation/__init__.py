"""Metrics, audits and quality assessment, in NumPy."""
