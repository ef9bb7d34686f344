"""The generators of the reference pages, one module for each page. docs/generate.py runs them."""
