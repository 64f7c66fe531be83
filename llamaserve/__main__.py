from llamaserve.cli.main import main

main()
