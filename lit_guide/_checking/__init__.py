"""`lit-guide check`: a short guarded run of an unedited script."""
