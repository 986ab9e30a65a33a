"""A loaded model that takes a request and streams a reply. It knows nothing of sessions."""
