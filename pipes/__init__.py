"""The built-in stages. Import them from `episodepipes`."""
