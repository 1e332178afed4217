"""Finds which variables of a running loop are state: `resumable` and `savegame run`."""
