"""Network architectures, each split into a trunk and a last block."""
