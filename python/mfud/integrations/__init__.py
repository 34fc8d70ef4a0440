"""What the framework callbacks and the injected hooks share. Nothing in this package is a public API."""
