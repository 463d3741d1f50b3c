from realplan.cli import main

main()
