"""From logits to a token: logits processors, bans and seeded noise."""
