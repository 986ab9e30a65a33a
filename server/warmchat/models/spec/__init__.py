"""What a model is: a description of its layers, and one file for each family that makes it."""
