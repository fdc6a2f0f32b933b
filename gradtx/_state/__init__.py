"""Reading, describing, storing and converting optimizer state."""
