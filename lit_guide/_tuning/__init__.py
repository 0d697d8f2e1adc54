"""`lit-guide tune`: measures the speed techniques on a job."""
