"""The HTTP servers: several APIs over language models, a CNN's routes, and replicas behind one port."""
