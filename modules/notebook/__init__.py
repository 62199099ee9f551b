"""The texts of the Notebook and Default tabs. Each is a tree of changes, typed or generated."""
