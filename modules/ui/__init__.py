"""The page. Its scripts and styles are in static/."""
