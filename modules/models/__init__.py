"""The Model interface, and its local and remote implementations."""
