"""The private parts behind GuideCLI."""
