"""Research loaders, each rebuilt as one chain of public pipes."""
