from bitlathe.app.cli.main import main

main()
