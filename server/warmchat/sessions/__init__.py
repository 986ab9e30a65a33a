"""Conversations: their tree, the life of a turn, resuming and recovery."""
