"""What a chat draws on, each kept as plain files: characters, lorebooks, personas and chat templates."""
