"""OpenAI's Chat Completions and Responses, translated to and from our own messages and options."""
