from attnproc.cli.main import main

main()
