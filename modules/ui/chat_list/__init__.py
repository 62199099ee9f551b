"""The left sidebar: the list of chats or documents."""
