"""Tool calls: each family's format, and the prompt, grammar and parser built from it."""
