"""`lerobot-train`, with savegame's checkpoints."""

from savegame.integrations.lerobot._command import main

if __name__ == "__main__":
    main()
