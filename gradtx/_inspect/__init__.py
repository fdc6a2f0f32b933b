"""Reading and describing an optimizer and its state."""
