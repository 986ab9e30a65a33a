"""The inference engine. It knows token ids, and nothing of text, sockets or stores."""
