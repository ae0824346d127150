"""The typed, closed configuration, and its loading from YAML."""
