"""Look after the data folder: daily backups, deleting for good, and `tokenloom backup` and `restore`."""
