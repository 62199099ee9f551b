"""Find checkpoints and adapters on this machine, and tell their kind and size without loading them."""
