"""Characters, and the prompts and turns of a chat."""
