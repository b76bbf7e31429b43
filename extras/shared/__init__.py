"""What several of the further stages use."""
