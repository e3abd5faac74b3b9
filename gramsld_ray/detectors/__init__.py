"""Networks, losses and decoders, in torch."""
