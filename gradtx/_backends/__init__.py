"""Running each leaf's function. All that exists only to steer a compiler is here."""
