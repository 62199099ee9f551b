"""Speed and memory, as ratios to a peer in one run. docs/speed.md has the method and the figures."""
