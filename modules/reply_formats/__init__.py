"""How models write reasoning and tool calls: each format's parser and grammar."""
