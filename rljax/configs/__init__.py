"""The shipped configs. Each file has a `get_config()`, and its name is what `--config` takes."""
