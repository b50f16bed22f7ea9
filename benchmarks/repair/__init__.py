"""One run with a typed output and one repair, against a model that answers at once."""
