"""The subcommands, one per module. A module's name is the command's name, and its docstring is the help text."""
