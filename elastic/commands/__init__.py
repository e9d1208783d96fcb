"""One module for each group of subcommands. Heavy imports wait until a command runs."""
