"""The guard's rules, one file per family, and what runs them. All of it is private."""
