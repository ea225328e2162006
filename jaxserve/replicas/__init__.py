"""Several servers behind one address. Ray Serve places, watches and scales them, and a gateway relays calls."""
