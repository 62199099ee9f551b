"""The tuned forward passes, one file for each model family."""
