"""The inside of `open_dataset`: telling a dataset's layout from its files, and the chain that reads each."""
