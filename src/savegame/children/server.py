"""A fork server imports this, and so outlasts a signal to the whole job. It still ends with its last client."""

import os
import signal

from savegame.children import inside

inside.shield(None, (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
os.register_at_fork(after_in_child=lambda: inside.shield(None, ()))
