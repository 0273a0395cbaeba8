"""The public entry points. They share one engine and one set of options."""
