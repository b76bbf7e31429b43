"""What --fast turns on, and nothing else does."""
