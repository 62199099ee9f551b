"""Tokenloom. docs/architecture.md is the map."""
