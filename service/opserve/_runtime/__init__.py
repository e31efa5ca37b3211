"""What all work shares: the scheduler, the memory budget, messages, errors, settings, metrics and logs."""
