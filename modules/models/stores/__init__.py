"""Where models are kept on this machine, by us and by other programs. Nothing here writes, or makes a request."""
