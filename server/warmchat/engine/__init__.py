"""The step loop. It knows token ids, and nothing of text, sockets or stores."""
