"""OpenAI's API: chats, completions and responses."""
