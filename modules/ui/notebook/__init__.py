"""The Notebook and Default tabs."""
