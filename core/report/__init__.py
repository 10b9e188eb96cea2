"""A run as people read it: its events summed up, and the HTML report."""
