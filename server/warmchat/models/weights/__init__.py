"""Reading a model's weights, with one reader for each file format."""
