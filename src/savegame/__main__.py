"""`python -m savegame` is the `savegame` command."""

from savegame.cli import main

main(prog_name="savegame")
