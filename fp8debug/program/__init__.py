"""A traced call, what is known of it, and the ways to run it with changes."""
