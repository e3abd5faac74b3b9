"""The training loop, its datasets and its optimisers, in torch and without Ray."""
