"""The C-STORE service: it stores objects, sees when a series is whole, and finds its plan."""
