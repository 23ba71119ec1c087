"""The `couchside` command."""
