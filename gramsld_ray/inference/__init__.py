"""Stored models, feature extraction and prediction, in torch and without Ray."""
