"""Networks and the compiled loops that train them."""
