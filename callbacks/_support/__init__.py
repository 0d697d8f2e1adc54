"""Private parts that the callbacks and the bases share."""
