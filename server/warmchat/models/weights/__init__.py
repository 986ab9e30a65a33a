"""Reading a model's weights, with one reader for each file format. Only code that decides their values is here."""
