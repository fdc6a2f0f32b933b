"""What several wrappers build on."""
