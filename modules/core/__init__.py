"""The types and rules that every layer shares: settings, load options, messages, stop matching and limits."""
