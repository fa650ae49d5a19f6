"""Other engines, and the comparison with them."""
