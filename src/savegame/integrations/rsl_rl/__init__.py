"""rsl_rl: `attach(runner, directory)`, then `runner.learn(n)` as before."""

from savegame.integrations.rsl_rl._runner import Attachment, attach

__all__ = ["Attachment", "attach"]
