"""What users run, as `python -m recipes.<name> <subcommand>`."""
