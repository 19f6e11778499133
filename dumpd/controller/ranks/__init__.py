"""The ranks that are connected: who they are, what they are told, and what they answer."""
