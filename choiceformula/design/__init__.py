"""Terms and data to the term plan, and the map from coefficients to utilities."""
