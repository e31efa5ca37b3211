"""What every transport shares: keys, admission, the endpoints, metrics and the life cycle."""
