"""Each section is a function from a Lab to Markdown tables."""
