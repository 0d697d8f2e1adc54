"""What runs the guard's checks: the callback, the shared observers and the schedule."""
