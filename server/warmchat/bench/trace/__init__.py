"""Replays a trace of real requests: `warmchat bench --trace`."""
