"""The service's side of the models: their files, cards and chat formats, and pulling and deleting them."""
