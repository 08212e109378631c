"""`python -m rljax` is the `rljax` command."""

from rljax.cli.main import main

main()
