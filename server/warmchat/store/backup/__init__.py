"""What `warmchat backup` reads from, and the file that it writes."""
