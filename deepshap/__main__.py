from deepshap.cli import main

main()
