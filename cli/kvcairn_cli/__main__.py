from kvcairn_cli.main import main

main()
