"""Plumbing that a learner may skip: files, flags, checkpoints and devices."""
