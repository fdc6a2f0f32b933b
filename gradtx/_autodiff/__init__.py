"""Ways of differentiating a loss that know what the optimizer needs."""
