"""The one loop behind every interface: from prompts to jobs, and from their updates to replies."""
