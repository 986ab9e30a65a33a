"""The WebSocket endpoints, HTTP routes and access checks. Each API only parses, renders and maps errors."""
