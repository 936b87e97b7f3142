"""HTTP: each protocol translates to one request type, and back from one event stream."""
