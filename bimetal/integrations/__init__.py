"""Other libraries, running on bimetal. Each is imported only when it is asked for."""
