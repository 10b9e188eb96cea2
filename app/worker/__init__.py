"""The background worker: a thread in the window that hosts the core in a child process."""
