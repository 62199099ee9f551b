"""text-generation-webui's routes."""
