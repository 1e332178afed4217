from savegame.launch.script import main

main()
