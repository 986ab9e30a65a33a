"""Named assistants: their options and tools, and what a client that is bound to one may do and see."""
