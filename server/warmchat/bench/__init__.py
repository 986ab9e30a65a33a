"""`warmchat bench`: measures running servers over real sockets."""
