"""What the server does with a decoded request: resolve names, check, compute. It imports no web framework."""
