"""Token probabilities, alternatives and receipts, in a chat or a document."""
