"""Optional stages and other models, one file each, run as `python -m extras.NAME`."""
