"""What a running server holds, which the page and the APIs share."""
