"""Moving in and out: other tools' files and whole installations, and chats as JSON and Markdown."""
