"""What is remembered from the loop's start, and how a save or a restart compares with it."""
