"""Money, limits, the admission rule, and the stores that make holds durable."""
