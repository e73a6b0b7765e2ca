"""Classical machine learning and text operators."""
