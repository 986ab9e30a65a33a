"""What the dialects of other servers' APIs share: reading a request, errors, and the HTTP endpoint."""
