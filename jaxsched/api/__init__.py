"""The public names, one module for each part of the product."""
