"""The config: its schema, and reading it from YAML files and the command line. Imports no torch."""
