"""What a model is: its files, its weights, and a description of its layers."""
