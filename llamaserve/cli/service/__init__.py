"""`llamaserve service`: the server as a background program that starts when the user logs in."""
