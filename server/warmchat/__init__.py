"""A WebSocket chat server that keeps each session's KV cache warm."""
