"""The subcommands that are typed functions."""
