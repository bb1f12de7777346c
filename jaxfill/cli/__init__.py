"""The `jaxfill` command. Each subcommand is a module; `jaxfill.app` says what one looks like."""
