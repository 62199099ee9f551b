"""What the page's features share."""
