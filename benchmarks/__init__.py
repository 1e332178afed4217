"""savegame beside its peers. README.md has the method, and results.md the results."""
