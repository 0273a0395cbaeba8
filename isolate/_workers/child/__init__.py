"""Code that runs outside the caller: the keeper, the template and the workers."""
