"""A model without files, for `v41 serve --dummy` and the benchmarks: random weights, and routing like real text's."""
