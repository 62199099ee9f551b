"""The layers that model families share. Each is a named tuple of weights, so that a self-draft can map over them."""
