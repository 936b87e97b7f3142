"""One file a protocol. Each has a body that becomes a Request, and a reply made of Updates."""
