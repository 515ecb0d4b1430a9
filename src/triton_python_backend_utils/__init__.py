"""The name under which model.py files import their utilities."""
