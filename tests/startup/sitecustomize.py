"""The tests start hundreds of interpreters, and collecting garbage is a fifth of what importing torch costs each."""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
