"""What every child process shares: its connection to the launcher, and its error output."""
