"""The chat service: from messages to a prompt, and from the reply to typed events."""
