"""The `sysuq` command, with one module per subcommand. Heavy imports are inside the functions, to keep help fast."""
