"""The files and the names of published models."""
