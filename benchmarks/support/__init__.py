"""The runner, inputs and baselines that the benchmarks share."""
