"""A grid of runs, distributed over workers that coordinate through files and locks alone."""
