"""Budgets and deadlines in Python: `harness.yaml`, its tasks, and instrumented clients."""
