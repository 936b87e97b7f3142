"""Lowers the default layout to our own CPU operators. What matches no pattern stays a stock node."""
