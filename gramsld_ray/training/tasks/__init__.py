"""Training tasks: each defines a network, a batch sampler and a loss."""
