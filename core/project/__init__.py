"""What a user asks for and what is kept of it: settings, project files, run logs."""
