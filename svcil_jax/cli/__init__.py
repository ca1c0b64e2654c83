"""The command line: its parser, and one module with a `run(arguments)` for each command."""
