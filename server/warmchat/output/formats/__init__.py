"""How each family of models marks its reasoning and its tool calls. The parser and the grammars both read this."""
