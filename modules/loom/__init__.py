"""What is kept of how a reply came about: its tokens with their alternatives, and a receipt to write it again."""
