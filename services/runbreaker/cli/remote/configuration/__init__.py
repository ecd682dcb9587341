"""An organization's configuration as a YAML file: what `export` writes and `apply` makes so."""
