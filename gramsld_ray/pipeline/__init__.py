"""One module per workflow: selection, labelling, review, prediction, tuning and benchmarking."""
