from tensorop_cli.cli.main import main

main()
