"""Memory and devices."""
