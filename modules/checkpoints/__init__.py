"""Models as files: finding, fetching and sizing them. None of this imports torch."""
