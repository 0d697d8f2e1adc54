"""Runs first in every Python process that a test starts."""

import gc

# Full collections find next to nothing while torch and Lightning load, and slow that down a lot.
gc.set_threshold(700, 10, 1000)
