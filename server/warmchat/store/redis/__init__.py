"""The Redis store, which any number of servers may share."""
