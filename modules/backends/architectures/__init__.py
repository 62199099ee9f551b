"""The tuned forwards: a short file for each model family, built from `layers/` and listed in registry.py."""
