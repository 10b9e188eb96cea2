"""Whether an export will load, and how to make it, from config.json alone."""
