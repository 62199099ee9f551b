"""What users keep: the database, and their cards, lorebooks and templates."""
