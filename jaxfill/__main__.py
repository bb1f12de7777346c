from jaxfill.cli.main import main

main()
