"""Takes single live objects apart and puts them together, whatever holds them."""
