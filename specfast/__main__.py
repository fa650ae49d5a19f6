from specfast.cli import main

main()
