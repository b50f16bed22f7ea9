"""spendgate beside its peers, on the same work in one run. `python -m benchmarks --help` lists the sections."""
