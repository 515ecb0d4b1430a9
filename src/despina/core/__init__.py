"""What the server and its workers share. Imports only the standard library and NumPy."""
