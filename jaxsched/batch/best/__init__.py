"""`best`, the default solver: first solutions, and then a search until its budget ends or it meets the lower bound."""
