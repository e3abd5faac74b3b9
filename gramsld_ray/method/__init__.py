"""The papers' rules as pure functions."""
