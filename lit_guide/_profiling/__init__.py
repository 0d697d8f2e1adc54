"""`lit-guide profile`: where a training step's time goes."""
