"""Simulators whose state cannot be read. Their calls are recorded in a *journal*, and a resume replays them."""
