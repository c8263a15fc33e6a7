"""The nouns: episodes, columns, windows and fields."""
