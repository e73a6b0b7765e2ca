"""Fusion, layout assignment and the ordered list of launches."""
