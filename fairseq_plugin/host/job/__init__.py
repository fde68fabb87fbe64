"""A whole job in one command: text in, and ordered text out."""
