"""HTTP in and out, and the child process."""
