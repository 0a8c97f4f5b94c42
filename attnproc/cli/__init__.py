"""The `attnproc` command."""
