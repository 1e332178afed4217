"""Checkpoints on a disk or in an object store: writing, reading, listing and deleting their files."""
