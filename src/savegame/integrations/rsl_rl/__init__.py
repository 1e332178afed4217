"""rsl_rl: `attach(runner, directory)`, then `runner.learn(n)` as before."""

from savegame.integrations.rsl_rl._runner import attach

__all__ = ["attach"]
