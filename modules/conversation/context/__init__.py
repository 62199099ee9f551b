"""What a character adds to a chat's prompt: its card's texts, lore and notes."""
