"""`savegame report`: a run as one HTML file that works offline."""
