"""Keeps the user's files in step with the run: the logs that the loop writes, and the data that it reads."""
