"""Jobs, benchmark protocols and fits, each run by a trainer."""
