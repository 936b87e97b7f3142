"""Which tokens' keys and values are held, by whom, and the memory that they take."""
