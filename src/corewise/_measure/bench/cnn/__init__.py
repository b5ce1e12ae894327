"""`corewise vision bench`: a model's speed in each engine and precision, and the search for its fastest."""
