from warmchat.cli import main

main()
