"""The gateway as a service, and what else those who run it need: reports of named budgets, and a guard."""
