"""The benches: `llm` is `corewise bench`, and `cnn` is `corewise vision bench`."""
