"""Files in OpenAI's batch format: reading requests, keeping results, and a run that can be resumed."""
