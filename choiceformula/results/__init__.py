"""Results, their summary, and what is computed from them."""
