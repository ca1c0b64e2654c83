"""A conditional VAE that learns, forgets and samples classes."""
