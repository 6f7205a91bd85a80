"""What every stage shares: sites, tags, errors, and the program that `placed` carries."""
