"""The working parts of a Checkpointer."""
