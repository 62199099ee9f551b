"""Resumable downloads from the Hugging Face Hub and from links."""
