"""warmchat's own protocol: the session socket and the session routes."""
