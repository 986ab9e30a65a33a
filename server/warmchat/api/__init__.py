"""The WebSocket endpoint, HTTP routes and access checks. Translation only."""
