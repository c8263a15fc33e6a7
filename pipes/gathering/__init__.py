"""How `collate` fills a batch from the columns of its segments."""
