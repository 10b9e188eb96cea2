from multiprocessing import freeze_support

from bitlathe.app.cli.main import main

freeze_support()
main()
