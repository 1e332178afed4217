"""Checkpoints on disk: snapshots, change detection, writing, reading and the run directory."""
