"""Results as text, JSON, JUnit, traces and HTML."""
