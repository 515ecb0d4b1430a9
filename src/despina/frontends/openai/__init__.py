"""The OpenAI API, on the HTTP port. Each call becomes the requests that `generate` would make."""
