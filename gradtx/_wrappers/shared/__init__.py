"""What several wrappers build on. No wrapper imports another."""
