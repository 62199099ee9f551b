"""Replies that outlive their reader, with their token probabilities and receipts, and replaying them."""
