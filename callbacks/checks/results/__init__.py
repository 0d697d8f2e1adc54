"""Metrics, checkpoints and ranks."""
