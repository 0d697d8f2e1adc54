"""The guard's rules: a folder per family, and a file per rule. All of it is private."""
