"""What a run checks, prints, logs and saves."""
