"""How leaves and slots are laid out, encoded and rounded."""
