"""Jinja chat templates, rendered in worker processes with limits on time and memory."""
