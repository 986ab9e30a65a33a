"""Loading one model: planning its memory, building its parts, and measuring its steps."""
