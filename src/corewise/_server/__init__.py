"""The HTTP servers: OpenAI's API over a language model, a CNN's routes, and replicas behind one port."""
