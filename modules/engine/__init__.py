"""Tokens: jobs, sampling and raw stops, on the one thread that owns the model."""
