"""When to save and what to keep: pure functions over plain records."""
