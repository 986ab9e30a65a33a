"""transformers' own version of a model, which the slower runners run and the fast ones are checked against."""
