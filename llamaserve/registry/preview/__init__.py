"""Says what a model would be like on this machine before it is downloaded, and finds models worth downloading."""
