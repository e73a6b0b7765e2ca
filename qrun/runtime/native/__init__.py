"""The native executor: it traces a plan into regions and runs their compiled programs."""
