"""The header, and the notices that float above the page."""
