"""The method that every measurement shares."""
