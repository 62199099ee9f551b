"""Tokenizers, each seen as a table of bytes."""
