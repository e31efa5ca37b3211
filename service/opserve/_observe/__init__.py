"""What an operator sees of the server: a record of each request, the metrics and the log."""
